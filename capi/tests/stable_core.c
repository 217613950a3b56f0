/*
 * The core of the interface, which never changes. It is compiled as C99 and as C++, where a
 * declaration that differs from the header's is an error.
 */
#include <pincache.h>

#ifdef __cplusplus
extern "C" {
#endif
struct pincache_config *pincache_config_new(void);
int pincache_config_set(struct pincache_config *, const char *, const char *);
void pincache_config_free(struct pincache_config *);
int pincache_create(const pincache_config_t *,
                    int (*)(void *, const struct pincache_request *, void **),
                    int (*)(void *, void *), void *, struct pincache **);
int pincache_register(pincache_t *, void *, size_t, uint32_t, uint32_t, struct pincache_reg **);
void *pincache_handle(const pincache_reg_t *);
void *pincache_reg_addr(const pincache_reg_t *);
size_t pincache_reg_len(const pincache_reg_t *);
void pincache_release(pincache_t *, pincache_reg_t *);
void pincache_invalidate(pincache_t *, void *, size_t);
int pincache_destroy(pincache_t *);
#ifdef __cplusplus
}
#endif

#if PINCACHE_ACCESS_LOCAL_WRITE != 1 || PINCACHE_ACCESS_REMOTE_WRITE != 2 ||                       \
    PINCACHE_ACCESS_REMOTE_READ != 4 || PINCACHE_ACCESS_REMOTE_ATOMIC != 8 ||                      \
    PINCACHE_ACCESS_RELAXED_ORDERING != 1 << 20
#error "the access bits must be those of libibverbs"
#endif

int main(void)
{
    int same_layout = offsetof(pincache_request_t, addr) == 0 &&
                      offsetof(pincache_request_t, len) == sizeof(void *) &&
                      offsetof(pincache_request_t, access) == 2 * sizeof(void *);
    pincache_config_free(pincache_config_new());
    return !same_layout;
}
