#include "request.h"

#include <errno.h>

#include "record.h"

__attribute__((noinline)) static int hand_out_slowly(struct module *module, struct record *record,
                                                     pincache_reg_t *hold, struct abi_registration **reg)
{
    bool added = users_add(&record->users, &hold);
    *reg = added ? &record->reg : NULL;
    library.release(module->cache, hold);
    return added ? ABI_SUCCESS : ABI_ERR_OUT_OF_RESOURCE;
}

/* Takes over the hold. */
static inline int hand_out(struct module *module, pincache_reg_t *hold, struct abi_registration **reg)
{
    struct record *record = library.handle(hold);
    struct tally *own = own_tally(&record->users);
    if (__builtin_expect(!own || !tally_try_begin(own, hold), false))
        return hand_out_slowly(module, record, hold, reg);
    *reg = &record->reg;
    return ABI_SUCCESS;
}

static int to_openmpi_result(int result, const struct request *request)
{
    if (result == -ENOMEM)
        return ABI_ERR_OUT_OF_RESOURCE;
    if (request->transport_result != ABI_SUCCESS)
        return request->transport_result < 0 ? request->transport_result : ABI_ERROR;
    return result == -EINVAL ? ABI_ERR_BAD_PARAM : ABI_ERROR;
}

/* Whether an empty, null or unmapped range can be registered is for the transport to say. */
__attribute__((cold, noinline)) static int after_failure(struct module *module, struct request *request,
                                                         int result, struct abi_registration **reg)
{
    pincache_reg_t *hold = NULL;
    bool is_odd_range = !request->addr || !request->size || result == -EFAULT;
    if (is_odd_range && request->transport_result == ABI_SUCCESS)
        result = library.register_with(module->cache, request->addr ? request->addr : (void *) 1,
                                       request->size ? request->size : 1, request->rights,
                                       PINCACHE_FLAG_BYPASS, request, &hold);
    *reg = NULL;
    return result == 0 ? hand_out(module, hold, reg) : to_openmpi_result(result, request);
}

static uint32_t mode_of(const struct module *module, uint32_t flags)
{
    /* Any other flag is either BYPASS, or changes how the transport registers. */
    uint32_t shareable = ABI_FLAG_PERSIST | (module->knows_accelerators ? ABI_FLAG_ACCELERATOR_MEMORY : 0);
    if ((flags & ~shareable) || module->is_blind)
        return PINCACHE_FLAG_BYPASS;
    return flags & ABI_FLAG_PERSIST ? PINCACHE_FLAG_PERSISTENT : 0;
}

int request_register(struct abi_module *base, void *addr, size_t size, uint32_t flags,
                     int32_t access_flags, struct abi_registration **reg)
{
    struct module *module = module_of(base);
    struct request request = {addr, size, renumber_rights((uint32_t) access_flags), flags, ABI_SUCCESS};
    uint32_t mode = __builtin_expect(flags | module->is_blind, 0) ? mode_of(module, flags) : 0;
    pincache_reg_t *hold;
    int result = library.register_with(module->cache, addr, size, request.rights, mode, &request, &hold);
    return result == 0 ? hand_out(module, hold, reg) : after_failure(module, &request, result, reg);
}

__attribute__((noinline)) static int deregister_slowly(pincache_t *cache, struct record *record)
{
    pincache_reg_t *hold;
    if (!users_take(&record->users, &hold))
        return ABI_ERR_BAD_PARAM;
    library.release(cache, hold);
    return ABI_SUCCESS;
}

int request_deregister(struct abi_module *base, struct abi_registration *reg)
{
    /* Without a cache, finalize has freed every registration, held or not. */
    pincache_t *cache = module_of(base)->cache;
    if (__builtin_expect(!cache || !reg, false))
        return ABI_ERR_BAD_PARAM;
    struct record *record = record_of(reg);
    struct tally *own = own_tally(&record->users);
    pincache_reg_t *hold;
    if (__builtin_expect(!own || !tally_try_take(own, &hold), false))
        return deregister_slowly(cache, record);
    library.release(cache, hold);
    return ABI_SUCCESS;
}

int request_find(struct abi_module *base, void *addr, size_t size, struct abi_registration **reg)
{
    struct module *module = module_of(base);
    pincache_reg_t *hold;
    *reg = NULL;
    if (library.find(module->cache, addr, size, 0, &hold) != 0)
        return ABI_SUCCESS;
    return hand_out(module, hold, reg);
}
