/* A transport for Open MPI's rcache interface, on real io_uring pins. */
#ifndef TRANSPORT_H
#define TRANSPORT_H

#include "abi.h"
#include "ring.h"

extern struct abi_class mca_rcache_base_registration_t_class;
struct abi_module *mca_rcache_base_module_create(const char *name, void *user_data,
                                                 struct abi_resources *resources);
int mca_rcache_base_module_destroy(struct abi_module *module);

struct transport {
    struct ring ring;
    struct abi_module *rcache;
    int keys;   /* how many registrations may exist at once; 0 for any number */
    int result; /* a failure to inject */
};

struct pinned {
    struct abi_registration base;
    void *slot;
    uint32_t flags;
    int32_t access_flags;
};

static inline int live(struct transport *transport)
{
    return transport->ring.pins - transport->ring.unpins;
}

static inline int transport_pin(void *context, void *base, size_t size, struct abi_registration *reg)
{
    struct transport *transport = context;
    struct pinned *pinned = (struct pinned *) reg;
    CHECK(reg->base == base && reg->bound == reg->base + size - 1);
    CHECK_PTR(reg->rcache, transport->rcache);
    if (transport->result)
        return transport->result;
    if (transport->keys && live(transport) >= transport->keys)
        return ABI_ERR_OUT_OF_RESOURCE;
    int is_plain = mca_rcache_base_registration_t_class.instance_size < sizeof *reg;
    pinned->access_flags = is_plain ? reg->tail.plain.access_flags : reg->tail.gpu.access_flags;
    pinned->flags = reg->flags;
    int result =
        ring_pin(&transport->ring, &(pincache_request_t){.addr = base, .len = size}, &pinned->slot);
    return result == 0 ? ABI_SUCCESS : result == -EFAULT ? ABI_ERROR : ABI_ERR_OUT_OF_RESOURCE;
}

static inline int transport_unpin(void *context, struct abi_registration *reg)
{
    struct transport *transport = context;
    CHECK_OK(ring_unpin(&transport->ring, ((struct pinned *) reg)->slot));
    return ABI_SUCCESS;
}

static inline struct abi_resources resources_of(struct transport *transport, char *name)
{
    return (struct abi_resources){name, transport, sizeof(struct pinned), transport_pin,
                                  transport_unpin};
}

/* Asks for a cache as Open MPI's transports do. Returns NULL if there is none. */
static inline struct abi_module *transport_open(struct transport *transport, const char *name)
{
    ring_open(&transport->ring);
    struct abi_resources resources = resources_of(transport, strdup(name));
    transport->rcache = mca_rcache_base_module_create("grdma", NULL, &resources);
    memset(resources.cache_name, 'x', strlen(name));
    free(resources.cache_name);
    return transport->rcache;
}

static inline void transport_close(struct transport *transport)
{
    CHECK_OK(mca_rcache_base_module_destroy(transport->rcache));
    CHECK_EQ(live(transport), 0);
}

static inline struct pinned *hold(struct transport *transport, void *addr, size_t size,
                                  uint32_t flags, int32_t access_flags)
{
    struct abi_registration *reg;
    CHECK_OK(
        transport->rcache->register_range(transport->rcache, addr, size, flags, access_flags, &reg));
    return (struct pinned *) reg;
}

static inline void release(struct transport *transport, struct pinned *pinned)
{
    CHECK_OK(transport->rcache->deregister(transport->rcache, &pinned->base));
}

static inline void use(struct transport *transport, void *addr)
{
    release(transport, hold(transport, addr, 1, 0, 0));
}

/* The byte that a transfer from `addr` would send. */
static inline char read_through_cache(struct transport *transport, char *addr, uint32_t flags)
{
    struct pinned *pinned = hold(transport, addr, 1, flags, 0);
    char byte = ring_read_byte(&transport->ring, pinned->slot, addr);
    release(transport, pinned);
    return byte;
}

/* Gives a file new pages, with no call that names their address. */
static inline void renew_file(int file, size_t len)
{
    CHECK(ftruncate(file, 0) == 0 && ftruncate(file, (off_t) len) == 0);
}

static inline char *map_file(int *file, size_t len)
{
    *file = memfd_create("pages", 0);
    renew_file(*file, len);
    char *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, *file, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline int is_cached(struct transport *transport, void *addr)
{
    struct abi_registration *reg;
    CHECK_OK(transport->rcache->find(transport->rcache, addr, 1, &reg));
    if (reg)
        release(transport, (struct pinned *) reg);
    return reg != NULL;
}

#endif
