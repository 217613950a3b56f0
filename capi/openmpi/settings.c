#include "settings.h"

static struct parameter {
    const char *name;
    bool belongs_to_budget;
    const char *help;
    char *value;
} parameters[] = {
    {"max_bytes", true, "Evict idle registrations to stay below this size, such as 512M", NULL},
    {"max_regions", true, "Evict idle registrations to stay below this number", NULL},
    {"max_idle_regions", true, "Keep at most this many idle registrations", NULL},
    {"hard_max_bytes", true, "Refuse to register more than this size", NULL},
    {"hard_max_regions", true, "Refuse to make more than this many registrations", NULL},
    {"merge", false, "Join a request with the registrations that it overlaps: on or off", NULL},
    {"print_stats", false, "Print each cache's statistics when it is finalized: on or off", NULL},
};

enum { PARAMETER_COUNT = sizeof parameters / sizeof *parameters };

void settings_declare(struct abi_component *component)
{
    for (struct parameter *p = parameters; p < parameters + PARAMETER_COUNT; p++)
        abi_declare_parameter(component, p->name, p->help, &p->value);
}

static bool set(pincache_config_t *config, const char *name, const char *value)
{
    return pincache_config_set(config, name, value) == 0;
}

static bool configure(pincache_config_t *config, const pincache_t *namesake)
{
    for (struct parameter *p = parameters; p < parameters + PARAMETER_COUNT; p++) {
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
