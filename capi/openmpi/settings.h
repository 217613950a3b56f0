/* The component's MCA parameters, and the configuration that follows from them. */
#ifndef PINCACHE_OPENMPI_SETTINGS_H
#define PINCACHE_OPENMPI_SETTINGS_H

#include <pincache.h>

#include "abi.h"

/* Returns false if there is no memory. */
bool settings_declare(struct abi_component *component);

/*
 * The configuration of a new module's cache, which joins the budget of `namesake` unless that is
 * NULL. Returns NULL for a bad value, which pincache_last_error() then describes.
 */
pincache_config_t *settings_config(const pincache_t *namesake);

#endif
