/* This project's C library. The variant names a monitor, and the default is `auto`. Or it is "beside": then
 * UCX patches libc after the cache has. */
#include <dlfcn.h>
#include <pincache.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static pincache_t *cache;

static int backend_register(void *context, const pincache_request_t *request, void **handle)
{
    (void)context;
    *handle = request->addr;
    count(&registrations);
    return 0;
}

static int backend_deregister(void *context, void *handle)
{
    (void)context, (void)handle;
    count(&deregistrations);
    return 0;
}

static long ucx_events;

static void count_ucx_event(int type, void *event, void *argument)
{
    (void)type, (void)event, (void)argument;
    ucx_events++;
}

static void let_ucx_patch_libc(void)
{
    enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };
    void *ucx = dlopen(UCX_LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    int (*subscribe)(int, int, void (*)(int, void *, void *), void *) =
        ucx ? dlsym(ucx, "ucm_set_event_handler") : NULL;
    if (!subscribe || (signed char)subscribe(UCM_EVENT_VM_UNMAPPED, 1000, count_ucx_event, NULL) != 0)
        fail("cannot load %s", UCX_LIBRARY);
    long before = ucx_events;
    munmap(map(NULL, PAGE), PAGE);
    if (ucx_events == before)
        fail("UCX has not patched libc");
}

static inline void cache_open(const char *variant, size_t max_regions)
{
    bool is_beside_ucx = strcmp(variant, "beside") == 0;
    if (is_beside_ucx)
        variant = "";
    char limit[32];
    snprintf(limit, sizeof limit, "%zu", max_regions);
    pincache_config_t *config = pincache_config_new();
    /* Nothing is really pinned, and some workloads register more than the machine's memory. */
    int error = pincache_config_set(config, "max_bytes", "unlimited");
    if (!error)
        error = pincache_config_set(config, "max_regions", limit);
    if (!error)
        error = pincache_config_set(config, "monitor", *variant ? variant : "auto");
    if (!error)
        error = pincache_create(config, backend_register, backend_deregister, NULL, &cache);
    if (error)
        fail("pincache_create: %s", strerror(-error));
    pincache_config_free(config);
    if (is_beside_ucx)
        let_ucx_patch_libc();
    if (!*variant && strcmp(pincache_monitor(cache), "hooks+userfaultfd") != 0)
        fprintf(stderr, "note: the monitor is only %s; `pincache doctor` says why\n", pincache_monitor(cache));
}

static inline void *cache_get(char *addr, size_t len)
{
    pincache_reg_t *registration;
    int error = pincache_register(cache, addr, len, PINCACHE_ACCESS_LOCAL_WRITE, 0, &registration);
    if (error)
        fail("pincache_register: %s", strerror(-error));
    return registration;
}

static inline void cache_release(void *registration)
{
    pincache_release(cache, registration);
}

#define HAS_KEY
static inline uintptr_t cache_key(void *registration)
{
    return (uintptr_t)pincache_handle(registration);
}

#define HAS_LISTS
static inline void cache_use_list(char *const *addrs, const size_t *lens)
{
    pincache_buffer_t buffers[LIST_LEN];
    pincache_pieces_t *pieces;
    for (size_t i = 0; i < LIST_LEN; i++)
        buffers[i] = (pincache_buffer_t){cache, addrs[i], lens[i]};
    int error = pincache_register_pieces(buffers, LIST_LEN, PINCACHE_ACCESS_LOCAL_WRITE, 0, NULL, &pieces);
    if (error)
        fail("pincache_register_pieces: %s", strerror(-error));
    pincache_pieces_release(pieces);
}
