/* The operations of a module that take and give back holds. A hit and its release take no lock. */
#ifndef PINCACHE_OPENMPI_REQUEST_H
#define PINCACHE_OPENMPI_REQUEST_H

#include "abi.h"

int request_register(struct abi_module *base, void *addr, size_t size, uint32_t flags,
                     int32_t access_flags, struct abi_registration **reg);

int request_deregister(struct abi_module *base, struct abi_registration *reg);

/* Finding nothing is a success with a null registration. */
int request_find(struct abi_module *base, void *addr, size_t size, struct abi_registration **reg);

#endif
