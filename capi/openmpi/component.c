/*
 * The Open MPI rcache component "pincache".
 *
 * Transports ask for a cache by the name "grdma". So this component is found and selected under
 * its own name, and answers to that one from open until close.
 */
#include <string.h>

#include "library.h"
#include "module.h"
#include "settings.h"

#define OWN_NAME "pincache"
#define STOCK_NAME "grdma"

__attribute__((visibility("default"))) extern struct abi_component mca_rcache_pincache_component;

static bool list_contains(const char *list, const char *name)
{
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
    }
    return false;
}

/* A selection is empty (everything), "a,b" (only these), or "^a,b" (all but these). */
static bool stock_cache_is_selected(void)
{
    const char *selection = abi_rcache_selection();
    if (*selection == '^')
        return !list_contains(selection + 1, STOCK_NAME);
    return *selection == '\0' || list_contains(selection, STOCK_NAME);
}

static int component_open(void)
{
    /* Being installed must change nothing until the user asks. */
    if (stock_cache_is_selected() || !abi_check())
        return ABI_ERR_NOT_AVAILABLE;
    strcpy(mca_rcache_pincache_component.name, STOCK_NAME);
    return ABI_SUCCESS;
}

static int component_close(void)
{
    /* Open MPI unloads a component, and drops its parameters, by name. */
    strcpy(mca_rcache_pincache_component.name, OWN_NAME);
    return ABI_SUCCESS;
}

static int component_register_parameters(void)
{
    library_bind();
    return settings_declare(&mca_rcache_pincache_component) ? ABI_SUCCESS : ABI_ERR_OUT_OF_RESOURCE;
}

static struct abi_module *component_init(struct abi_resources *transport)
{
    return module_create(&mca_rcache_pincache_component, transport);
}

struct abi_component mca_rcache_pincache_component = {
    .mca_version = {2, 1, 0},
    .project_name = "opal",
    .framework_name = "rcache",
    .framework_version = {3, 3, 0}, /* what the stock components of both series say */
    .name = OWN_NAME,
    .version = {PINCACHE_BUILD_VERSION},
    .open = component_open,
    .close = component_close,
    .register_parameters = component_register_parameters,
    .init = component_init,
};
