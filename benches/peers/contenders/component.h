/* This project's Open MPI component, behind the very calls with which grdma is measured. build.sh
 * defines COMPONENT_PATH, in which Open MPI is to look for components. */
#include <stdio.h>
#include <stdlib.h>

#define cache_open open_selected_rcache
#include "grdma.h"
#undef cache_open

static inline void cache_open(const char *variant, size_t max_regions)
{
    char limit[32];
    snprintf(limit, sizeof limit, "%zu", max_regions);
    /* With grdma not selected, no other component can answer in its place. */
    setenv("OMPI_MCA_rcache", "pincache", 1);
    setenv("OMPI_MCA_mca_base_component_path", COMPONENT_PATH, 1);
    /* As in pincache.h. */
    setenv("OMPI_MCA_rcache_pincache_max_bytes", "unlimited", 1);
    setenv("OMPI_MCA_rcache_pincache_max_regions", limit, 1);
    setenv("OMPI_MCA_rcache_pincache_monitor", *variant ? variant : "auto", 1);
    open_selected_rcache(variant, max_regions);
}
