#include "record.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "accelerator.h"

static int to_cache_result(int result)
{
    return result == ABI_SUCCESS ? 0 : result == ABI_ERR_OUT_OF_RESOURCE ? -ENOMEM : -EIO;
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
    record->users.thread = this_thread();
    abi_construct_registration(&record->reg);
    /* Whoever can see it is a user. Keeping the true count here would be a shared write. */
    record->reg.ref_count = 1;
    return record;
}

static void unlist(struct record *record)
{
    if (record->listed)
        LIST_REMOVE(record, link);
    record->listed = false;
}

/* Marks accelerator memory as grdma does, and keeps what has no buffer id from being cached. */
static void note_memory(struct module *module, const pincache_request_t *range,
                        struct abi_registration *reg)
{
    pincache_allocation_t allocation = {0};
    enum memory_kind kind = accelerator_classify(range->addr, &allocation);
    if (range->memory == PINCACHE_MEMORY_DEVICE) {
        reg->flags |= ABI_FLAG_ACCELERATOR_MEMORY;
        reg->tail.gpu.buffer_id = allocation.id;
    } else if (kind != MEMORY_HOST || (reg->flags & ABI_FLAG_ACCELERATOR_MEMORY)) {
        /* The entry exists already, so it dies and serves only this request. */
        library.invalidate(module->cache, range->addr, range->len);
    }
}

int record_register(void *context, const pincache_request_t *range, void **handle)
{
    struct module *module = context;
    struct request *request = range->argument;
    struct record *record = record_new(module->transport.sizeof_reg);
    if (!record)
        return -ENOMEM;
    struct abi_registration *reg = &record->reg;
    reg->rcache = &module->base;
    reg->base = range->addr;
    reg->bound = reg->base + range->len - 1;
    reg->flags = request->flags;
    *abi_access_flags(reg) = (int32_t) renumber_rights(range->access);
    if (module->knows_accelerators)
        note_memory(module, range, reg);

    int result = module->transport.register_mem(module->transport.reg_data, range->addr,
                                                range->len, reg);
    if (result != ABI_SUCCESS) {
        free(record);
        request->transport_result = result;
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

    users_free(&record->users);
    record->reg.ref_count = 0;
    int result = module->transport.deregister_mem(module->transport.reg_data, &record->reg);
    /* After a failure the transport may still point at the registration. */
    if (result == ABI_SUCCESS)
        free(record);
    return to_cache_result(result);
}

void record_abandon_all(struct module *module, pincache_t *cache)
{
    for (;;) {
        /* The lock keeps a cache that shares the budget from freeing the record meanwhile. */
        pthread_mutex_lock(&module->records_lock);
        struct record *record = LIST_FIRST(&module->records);
        pincache_reg_t *hold;
        bool had_user = record && users_take(&record->users, &hold);
        if (record && !had_user)
            unlist(record);
        pthread_mutex_unlock(&module->records_lock);
        if (!record)
            return;
        if (had_user)
            library.release(cache, hold);
    }
}
