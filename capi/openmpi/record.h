/*
 * A record is the handle that the cache keeps for one of the transport's registrations.
 *
 * Open MPI names a registration by its address alone when it lets go, while the cache wants back
 * the very hold that it gave. So a record keeps one hold for all of Open MPI's users, and counts
 * them.
 */
#ifndef PINCACHE_OPENMPI_RECORD_H
#define PINCACHE_OPENMPI_RECORD_H

#include "module.h"

/* The cache's callbacks. Their context is the module. */
int record_register(void *module, const pincache_request_t *request, void **handle);
int record_deregister(void *module, void *handle);

/* Open MPI's register operation, with its flags, rights and result codes. */
int record_acquire(struct module *module, void *addr, size_t size, uint32_t flags,
                   int32_t access_flags, struct abi_registration **reg);

/* Adds a user to the registration behind `hold`, and takes over the hold. */
struct abi_registration *record_add_user(pincache_t *cache, pincache_reg_t *hold);

/* Returns false if the registration has no user. */
bool record_remove_user(pincache_t *cache, struct abi_registration *reg);

/* Lets go of everything that the transport still holds. */
void record_abandon_all(struct module *module, pincache_t *cache);

#endif
