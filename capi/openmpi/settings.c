#include "settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

/* One for each of the library's settings. Open MPI keeps the address of `value`, so none is freed. */
static struct parameter {
    struct parameter *next;
    bool belongs_to_budget;
    char *value;
    char name[];
} *parameters;

static bool out_of_memory;

/* Open MPI registers a component again each time it opens the framework. */
static struct parameter *parameter_for(const pincache_setting_t *setting)
{
    struct parameter **link = &parameters;
    while (*link && strcmp((*link)->name, setting->name) != 0)
        link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link + strlen(setting->name) + 1))) {
        strcpy((*link)->name, setting->name);
        (*link)->belongs_to_budget = setting->flags & PINCACHE_SETTING_BUDGET;
    }
    return *link;
}

static void declare(void *component, const pincache_setting_t *setting)
{
    struct parameter *parameter = parameter_for(setting);
    char help[512];
    snprintf(help, sizeof help, "%s It takes %s.", setting->summary, setting->values);
    if (parameter)
        abi_declare_parameter(component, parameter->name, help, &parameter->value);
    else
        out_of_memory = true;
}

bool settings_declare(struct abi_component *component)
{
    out_of_memory = false;
    return library.list_settings(declare, component) == 0 && !out_of_memory;
}

static bool set(pincache_config_t *config, const char *name, const char *value)
{
    return library.config_set(config, name, value) == 0;
}

static bool is_given(const char *value)
{
    return value && *value;
}

/* What the user has said about a setting, in its parameter or else in its variable. */
static const char *choice(const char *name, const char *variable)
{
    for (struct parameter *p = parameters; p; p = p->next)
        if (strcmp(p->name, name) == 0 && is_given(p->value))
            return p->value;
    return getenv(variable);
}

static bool wants_reaper(void)
{
    const char *timeout = choice("idle_timeout", "PINCACHE_IDLE_TIMEOUT");
    /* Every way to turn the timeout off is a word or a zero. */
    return is_given(choice("reaper", "PINCACHE_REAPER")) || (timeout && strpbrk(timeout, "123456789"));
}

/* Where the component differs from the library. None is a budget's, or it would leave the process's budget. */
static bool set_defaults(pincache_config_t *config)
{
    if (library.run_report && !set(config, "print_stats", "off"))
        return false;
    if (abi_forbids_leave_pinned() && !set(config, "leave_pinned", "off"))
        return false;
    /* A transport may not expect calls from a thread of ours. */
    return wants_reaper() || set(config, "reaper", "off");
}

static bool configure(pincache_config_t *config, const pincache_t *namesake)
{
    if (!set_defaults(config))
        return false;
    for (struct parameter *p = parameters; p; p = p->next) {
        bool applies = is_given(p->value) && !(namesake && p->belongs_to_budget);
        if (applies && !set(config, p->name, p->value))
            return false;
    }
    return !namesake || library.config_share_budget(config, namesake) == 0;
}

pincache_config_t *settings_config(const pincache_t *namesake)
{
    pincache_config_t *config = library.config_new();
    if (configure(config, namesake))
        return config;
    library.config_free(config);
    return NULL;
}
