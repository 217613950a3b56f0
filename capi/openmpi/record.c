#include "record.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct record {
    pthread_mutex_t lock; /* guards `hold` and the registration's ref_count */
    pincache_reg_t *hold; /* set while ref_count > 0 */
    bool listed;          /* with `link`, guarded by the module's records_lock */
    LIST_ENTRY(record) link;
    _Alignas(64) struct abi_registration reg; /* really the transport's sizeof_reg bytes */
};

/* The transport's failures cross the cache as codes below every errno. */
enum { TRANSPORT_ERROR_BASE = -4096 };

/* The flags of the uncached or persistent request that this thread is making, for the transport. */
static _Thread_local uint32_t request_flags;

static struct record *record_of(struct abi_registration *reg)
{
    return (struct record *) ((char *) reg - offsetof(struct record, reg));
}

/* The two numberings differ only in that remote read and remote write trade places. */
static uint32_t renumber_rights(uint32_t rights)
{
    return (rights & (ABI_ACCESS_LOCAL_WRITE | ABI_ACCESS_REMOTE_ATOMIC)) |
           (rights & ABI_ACCESS_REMOTE_READ ? PINCACHE_ACCESS_REMOTE_READ : 0) |
           (rights & ABI_ACCESS_REMOTE_WRITE ? PINCACHE_ACCESS_REMOTE_WRITE : 0);
}

static int to_cache_result(int result)
{
    if (result == ABI_SUCCESS)
        return 0;
    if (result == ABI_ERR_OUT_OF_RESOURCE)
        return -ENOMEM;
    return TRANSPORT_ERROR_BASE + (result < 0 ? result : ABI_ERROR);
}

static int to_openmpi_result(int result)
{
    if (result < TRANSPORT_ERROR_BASE)
        return result - TRANSPORT_ERROR_BASE;
    if (result == -ENOMEM)
        return ABI_ERR_OUT_OF_RESOURCE;
    return result == -EINVAL ? ABI_ERR_BAD_PARAM : ABI_ERROR;
}

static struct record *record_new(size_t sizeof_reg)
{
    size_t size = offsetof(struct record, reg) + sizeof_reg;
    if (size < sizeof(struct record))
        size = sizeof(struct record);
    void *memory;
    if (posix_memalign(&memory, _Alignof(struct record), size) != 0)
        return NULL;
    struct record *record = memset(memory, 0, size);
    pthread_mutex_init(&record->lock, NULL);
    abi_construct_registration(&record->reg);
    return record;
}

static void record_free(struct record *record)
{
    pthread_mutex_destroy(&record->lock);
    free(record);
}

static void unlist(struct record *record)
{
    if (record->listed)
        LIST_REMOVE(record, link);
    record->listed = false;
}

int record_register(void *context, const pincache_request_t *request, void **handle)
{
    struct module *module = context;
    struct record *record = record_new(module->transport.sizeof_reg);
    if (!record)
        return -ENOMEM;
    struct abi_registration *reg = &record->reg;
    reg->rcache = &module->base;
    reg->base = request->addr;
    reg->bound = reg->base + request->len - 1;
    reg->flags = request_flags;
    *abi_access_flags(reg) = (int32_t) renumber_rights(request->access);

    int result = module->transport.register_mem(module->transport.reg_data, request->addr,
                                                request->len, reg);
    if (result != ABI_SUCCESS) {
        record_free(record);
        return to_cache_result(result);
    }
    pthread_mutex_lock(&module->records_lock);
    LIST_INSERT_HEAD(&module->records, record, link);
    record->listed = true;
    pthread_mutex_unlock(&module->records_lock);
    *handle = record;
    return 0;
}

int record_deregister(void *context, void *handle)
{
    struct module *module = context;
    struct record *record = handle;
    pthread_mutex_lock(&module->records_lock);
    unlist(record);
    pthread_mutex_unlock(&module->records_lock);

    int result = module->transport.deregister_mem(module->transport.reg_data, &record->reg);
    /* After a failure the transport may still point at the registration. */
    if (result == ABI_SUCCESS)
        record_free(record);
    return to_cache_result(result);
}

int record_acquire(struct module *module, void *addr, size_t size, uint32_t flags,
                   int32_t access_flags, struct abi_registration **reg)
{
    /*
     * Two kinds of request are never shared. No hook sees accelerator memory being freed. And any
     * flag but PERSIST is either BYPASS, or changes how the transport registers.
     */
    uint32_t mode = 0;
    if ((flags & ~(uint32_t) ABI_FLAG_PERSIST) || abi_may_be_accelerator_memory(addr))
        mode = PINCACHE_FLAG_BYPASS;
    else if (flags)
        mode = PINCACHE_FLAG_PERSISTENT;

    pincache_t *cache = module->cache;
    pincache_reg_t *hold;
    if (flags)
        request_flags = flags;
    /* Whether an empty or null buffer can be registered is for the transport to say. */
    int result = pincache_register(cache, addr ? addr : (void *) 1, size ? size : 1,
                                   renumber_rights((uint32_t) access_flags), mode, &hold);
    if (flags)
        request_flags = 0;
    *reg = result == 0 ? record_add_user(cache, hold) : NULL;
    return result == 0 ? ABI_SUCCESS : to_openmpi_result(result);
}

struct abi_registration *record_add_user(pincache_t *cache, pincache_reg_t *hold)
{
    struct record *record = pincache_handle(hold);
    pthread_mutex_lock(&record->lock);
    bool first = record->reg.ref_count++ == 0;
    if (first)
        record->hold = hold;
    pthread_mutex_unlock(&record->lock);
    if (!first)
        pincache_release(cache, hold);
    return &record->reg;
}

bool record_remove_user(pincache_t *cache, struct abi_registration *reg)
{
    struct record *record = record_of(reg);
    pthread_mutex_lock(&record->lock);
    bool had_user = reg->ref_count > 0;
    pincache_reg_t *last = had_user && --reg->ref_count == 0 ? record->hold : NULL;
    pthread_mutex_unlock(&record->lock);
    /* This may free the record. */
    if (last)
        pincache_release(cache, last);
    return had_user;
}

void record_abandon_all(struct module *module, pincache_t *cache)
{
    for (struct record *record;;) {
        pthread_mutex_lock(&module->records_lock);
        record = LIST_FIRST(&module->records);
        pincache_reg_t *hold = record && record->reg.ref_count > 0 ? record->hold : NULL;
        if (record)
            unlist(record);
        pthread_mutex_unlock(&module->records_lock);
        if (!record)
            return;
        if (hold)
            pincache_release(cache, hold);
    }
}
