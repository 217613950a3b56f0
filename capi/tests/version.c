/* The header's macros, the library and Cargo.toml, which gives CARGO_VERSION, name one version. */
#include <pincache.h>

#include "check.h"

#if PINCACHE_VERSION_NUMBER < 2000
#error "the number must work in #if, and be above that of 0.1.0"
#endif

int main(void)
{
    int major, minor, patch;
    CHECK_OK(strcmp(pincache_version(), CARGO_VERSION));
    CHECK_EQ(sscanf(CARGO_VERSION, "%d.%d.%d", &major, &minor, &patch), 3);
    CHECK_EQ(PINCACHE_VERSION_MAJOR, major);
    CHECK_EQ(PINCACHE_VERSION_MINOR, minor);
    CHECK_EQ(PINCACHE_VERSION_PATCH, patch);
    CHECK_EQ(PINCACHE_VERSION_NUMBER, major * 1000000 + minor * 1000 + patch);
    return 0;
}
