/* The `ibv_mr` that the program gets: its own address and length, with the keys of a registration. */
#ifndef RUN_VERBS_PROXY_H
#define RUN_VERBS_PROXY_H

#include "domain.h"
#include "real.h"

struct proxy;

/* Returns 0 or a negative errno. On success the proxy takes the lease over. */
int proxy_create(const struct lease *lease, const struct request *request, uint32_t flags, struct verbs_mr **mr);

/* NULL for a region of libibverbs' own. */
struct proxy *proxy_of(struct verbs_mr *mr);

/* These have the results of ibv_dereg_mr(), ibv_rereg_mr() and ibv_unimport_mr(). */
int proxy_deregister(struct proxy *proxy);
int proxy_reregister(struct proxy *proxy, int flags, struct verbs_pd *pd, void *addr, size_t length, int access);
void proxy_unimport(struct proxy *proxy);

#endif
