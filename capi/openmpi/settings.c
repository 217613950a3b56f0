#include "settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One for each of the library's settings. Open MPI keeps the address of `value`, so none is freed. */
static struct parameter {
    struct parameter *next;
    bool belongs_to_budget;
    char *value;
    char name[];
} *parameters;

static bool out_of_memory;

/* These have no parameter, because `configure` or Open MPI's own hook decides them. */
static bool is_fixed(const char *name)
{
    static const char *const fixed[] = {"monitor", "cache_shared_mappings", "leave_pinned", "reaper",
                                        "idle_timeout", "flush_before_fork", "max_whole_allocation",
                                        "max_device_bytes", "single_thread"};
    for (size_t index = 0; index < sizeof fixed / sizeof *fixed; index++)
        if (strcmp(name, fixed[index]) == 0)
            return true;
    return false;
}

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
    if (is_fixed(setting->name))
        return;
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
    return pincache_list_settings(declare, component) == 0 && !out_of_memory;
}

static bool set(pincache_config_t *config, const char *name, const char *value)
{
    return pincache_config_set(config, name, value) == 0;
}

static bool configure(pincache_config_t *config, const pincache_t *namesake)
{
    for (struct parameter *p = parameters; p; p = p->next) {
        bool applies = p->value && *p->value && !(namesake && p->belongs_to_budget);
        if (applies && !set(config, p->name, p->value))
            return false;
    }
    if (namesake && pincache_config_share_budget(config, namesake) != 0)
        return false;

    /*
     * With no word of unmaps, a registration is good only while its own users hold it. A merged one
     * would keep the pages of a user that has left.
     */
    if (!abi_reports_unmaps() && !(set(config, "leave_pinned", "off") && set(config, "merge", "off")))
        return false;

    /* Open MPI's hook does the watching, and a transport may not expect a thread of ours. */
    return set(config, "monitor", "external") && set(config, "reaper", "off");
}

pincache_config_t *settings_config(const pincache_t *namesake)
{
    pincache_config_t *config = pincache_config_new();
    if (configure(config, namesake))
        return config;
    pincache_config_free(config);
    return NULL;
}
