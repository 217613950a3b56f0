/*
 * pincache: a cache of memory registrations.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * These rules hold for every call:
 *
 * - An `int` result is 0 or a negative errno, and pincache_last_error() then says more. Outputs are
 *   written only on success.
 * - A null pointer gives -EINVAL where an `int` is returned. Any other call does nothing with it,
 *   and returns 0 or NULL. Any other pointer must be valid: one that this library gave out and
 *   that has not been freed or released, or memory of the stated type.
 * - Any number of threads may use one cache at once, until pincache_destroy().
 * - Callbacks run concurrently and on any thread, the library's own included. Hold no lock that
 *   they take while you call the cache. They must return: no longjmp, no C++ exception. They may
 *   yield to other coroutines of their thread, which count as inside the callback until it returns.
 * - No call is a cancellation point, and pthread_cancel() is put off while a callback runs.
 * - pincache_invalidate() is async-signal-safe and may be called inside free(). No other call is.
 * - In a forked child an inherited cache gives -ECHILD. New caches work.
 * - When malloc() fails, a call that needs memory gives -ENOMEM. Hits, release and destroy go on working.
 *   A list needs memory even if every piece is a hit.
 * - The library never exits, and prints only what the print_stats setting asks for. An internal
 *   fault gives -ENOTRECOVERABLE.
 */

#ifndef PINCACHE_H
#define PINCACHE_H

/* Generated from capi/src by `make generated`. Edit the Rust, not this file. */

#include <stddef.h>
#include <stdint.h>

// The version of this header. pincache_version() gives that of the library that was loaded.
#define PINCACHE_VERSION_MAJOR 0
#define PINCACHE_VERSION_MINOR 2
#define PINCACHE_VERSION_PATCH 0

// For `#if`: 1.2.3 is 1002003. The header of 0.1.0 lacks it, which `#if` takes for 0.
#define PINCACHE_VERSION_NUMBER \
    (PINCACHE_VERSION_MAJOR * 1000000 + PINCACHE_VERSION_MINOR * 1000 + PINCACHE_VERSION_PATCH)

// Access bits have the values of libibverbs' flags. Local read is implied. A hit has at least the
// rights that were asked for.
#define PINCACHE_ACCESS_LOCAL_WRITE 1

#define PINCACHE_ACCESS_REMOTE_WRITE 2

#define PINCACHE_ACCESS_REMOTE_READ 4

#define PINCACHE_ACCESS_REMOTE_ATOMIC 8

// An attribute, not a right: a hit matches it exactly.
#define PINCACHE_ACCESS_RELAXED_ORDERING (1 << 20)

// Register just these pages (and any that `alignment` adds) and rights, share them with nobody, and
// deregister on release.
#define PINCACHE_FLAG_BYPASS 1

// Register anew, let other requests share it while it is held, and deregister at the last release.
#define PINCACHE_FLAG_PERSISTENT 2

// A key to just these bytes with just these rights, so that a device refuses a peer's overrun.
// Only a registration of the very same hits. Since 0.2.0.
#define PINCACHE_FLAG_EXACT 4

// Cache this range even if it is shared or backed by a file, and serve every request inside it. The caller
// promises that nobody truncates the file or punches holes in it, or calls pincache_invalidate() then.
// Since 0.2.0.
#define PINCACHE_FLAG_VOUCH 8

// Wait for other holds to be released, where the request would fail with a transient lack of room. That
// is for ever if only this thread could release them, so a progress thread uses it with pincache_begin().
// Since 0.2.0.
#define PINCACHE_FLAG_WAIT_FOR_ROOM 16

// Ordinary memory.
#define PINCACHE_MEMORY_HOST 0

// An allocation on a device, such as a GPU.
#define PINCACHE_MEMORY_DEVICE 1

// Held, and kept afterwards.
#define PINCACHE_ENTRY_HELD 0

// Cached, and free to be evicted.
#define PINCACHE_ENTRY_IDLE 1

// Retired, and waiting for its last holder or for collection.
#define PINCACHE_ENTRY_DEAD 2

// Held, and deregistered at its last release.
#define PINCACHE_ENTRY_UNCACHED 3

// It would hit. Later versions may add reasons. All are since 0.2.0.
#define PINCACHE_MISS_NONE 0

// No registration has covered the range, as far as the cache remembers.
#define PINCACHE_MISS_FIRST_USE 1

// One that covered it was evicted, or found no room because all others were held.
#define PINCACHE_MISS_EVICTED 2

// One that covered it lost its pages, or was invalidated or revoked.
#define PINCACHE_MISS_REPLACED 3

// One covers it, but with other access bits.
#define PINCACHE_MISS_MORE_RIGHTS 4

// The memory is shared or backed by a file: see PINCACHE_FLAG_VOUCH.
#define PINCACHE_MISS_SHARED_MAPPING 5

// No monitor can tell when its pages are replaced.
#define PINCACHE_MISS_UNWATCHABLE 6

// It would exceed a limit all by itself.
#define PINCACHE_MISS_TOO_LARGE 7

// A flag, or leave_pinned=off, asks for a miss.
#define PINCACHE_MISS_BYPASS 8

// The deregister callback failed, so the key may still work and the pages stay pinned.
#define PINCACHE_NOTICE_DEREGISTRATION_FAILED 1

// pincache_monitor() has a new answer.
#define PINCACHE_NOTICE_MONITOR_CHANGED 2

// The trace file takes no more. What it has stays readable.
#define PINCACHE_NOTICE_TRACE_STOPPED 3

// The setting belongs to the budget, so a cache that shares another's must leave it alone.
#define PINCACHE_SETTING_BUDGET 1

struct pincache;

struct pincache_budget;

struct pincache_config;

struct pincache_pending;

struct pincache_pieces;

struct pincache_reg;

struct pincache_revocation;

// Settings for pincache_create(). While one thread changes them, no other may use them.
typedef struct pincache_config pincache_config_t;

// A registration cache.
typedef struct pincache pincache_t;

// What to register. Only the library fills one in, so later versions may add fields at the end.
struct pincache_request {
    // With `len`: whole pages, or device allocations or a part of them. It is the caller's own bytes
    // for PINCACHE_FLAG_EXACT, and where only whole pages would be too long.
    void *addr;
    size_t len;
    // PINCACHE_ACCESS_* bits.
    uint32_t access;
    // PINCACHE_MEMORY_HOST or PINCACHE_MEMORY_DEVICE.
    uint32_t memory;
    // The device's ordinal, or 0 for host memory.
    uint32_t device;
    // That of the request that missed, or NULL. Since 0.2.0.
    void *argument;
};

typedef struct pincache_request pincache_request_t;

// Registers a range and stores any pointer-sized value in `*handle`. Returns 0 or a negative errno.
//
// -ENOMEM, -ENOSPC and -EAGAIN mean "exhausted": the cache evicts and calls again. Any other
// failure goes back to the caller of pincache_register() as it is.
typedef int (*pincache_register_fn)(void *context, const pincache_request_t *request, void **handle);

// Undoes one registration. It is called exactly once for each, even if it fails.
typedef int (*pincache_deregister_fn)(void *context, void *handle);

// One hold on a registration. Two holds on one registration may or may not be the same pointer.
typedef struct pincache_reg pincache_reg_t;

// One range of a list, and the cache that is to register it. Since 0.2.0.
struct pincache_buffer {
    pincache_t *cache;
    void *addr;
    size_t len;
};

typedef struct pincache_buffer pincache_buffer_t;

// The pieces of a list, in the order of its buffers and then of their addresses. Since 0.2.0.
typedef struct pincache_pieces pincache_pieces_t;

// A part of one buffer. Only the library fills one in, so later versions may add fields at the end.
// Since 0.2.0.
struct pincache_piece {
    // The index of its buffer in the list.
    size_t buffer;
    // With `len`: its bytes of that buffer. The registration may be wider.
    void *addr;
    size_t len;
    // What the register callback stored.
    void *handle;
    // It is released with the other pieces. To keep it longer, use pincache_hold().
    const pincache_reg_t *reg;
};

typedef struct pincache_piece pincache_piece_t;

// A request that is being served in the background. One thread at a time may use it. It needs one call
// of a take function, or of pincache_pending_free(). Since 0.2.0.
typedef struct pincache_pending pincache_pending_t;

// Tells when a revoked registration has been deregistered. It may outlive its cache.
typedef struct pincache_revocation pincache_revocation_t;

// One allocation on a device. The library zeroes it, and your pincache_allocation_fn fills it in.
//
// It never grows, so a callback may assign the whole structure. More facts about an allocation would
// come through a new setter, whose callback fills in a structure that carries its own size.
struct pincache_allocation {
    void *addr;
    size_t len;
    // Never given to another allocation, even one at the same address.
    uint64_t id;
    // The device's ordinal.
    uint32_t device;
};

typedef struct pincache_allocation pincache_allocation_t;

// Describes the device allocation that contains `addr`. Returns 0 or a negative errno.
//
// For host memory, return 0 and leave `*allocation` as it is.
typedef int (*pincache_allocation_fn)(void *context,
                                      const void *addr,
                                      pincache_allocation_t *allocation);

// How much is registered in one state.
struct pincache_usage {
    uint64_t entries;
    uint64_t bytes;
};

typedef struct pincache_usage pincache_usage_t;

// Counters since the cache was created, and what it holds now. Later versions may add fields at the
// end.
struct pincache_stats {
    // Requests served from the cache, and requests that were not.
    uint64_t hits;
    uint64_t misses;
    // The answers of pincache_find().
    uint64_t found;
    uint64_t not_found;
    // Idle entries given up for a limit, exhaustion, the idle timeout or on request.
    uint64_t evictions;
    // Entries retired because their pages went or they were revoked, and unmaps of held ranges.
    uint64_t invalidations;
    uint64_t held_unmaps;
    // Registrations that were widened, in range or in rights, to take in older ones.
    uint64_t merges;
    // Calls of the register callback that were repeated after exhaustion.
    uint64_t retries;
    // Misses that failed, and calls of the deregister callback that did.
    uint64_t failures;
    uint64_t failed_deregistrations;
    // The most bytes that were registered at once.
    uint64_t peak_bytes;
    // Each registration is in one of these four: see PINCACHE_ENTRY_*.
    pincache_usage_t held;
    pincache_usage_t idle;
    pincache_usage_t dead;
    pincache_usage_t uncached;
    // What the deregister callback failed to give back. It counts against the limits. Since 0.2.0.
    uint64_t leaked_bytes;
    // The registrations that exist now, leaked ones included. This and all below are since 0.2.0.
    uint64_t pinned_regions;
    uint64_t pinned_bytes;
    // All that the register callback has made.
    uint64_t registrations;
    uint64_t bytes_registered;
    // The time spent in the two callbacks.
    uint64_t register_nanoseconds;
    uint64_t deregister_nanoseconds;
    // `misses`, by their reasons: see PINCACHE_MISS_*.
    uint64_t misses_first_use;
    uint64_t misses_evicted;
    uint64_t misses_replaced;
    uint64_t misses_more_rights;
    uint64_t misses_shared_mapping;
    uint64_t misses_unwatchable;
    uint64_t misses_too_large;
    uint64_t misses_bypass;
};

typedef struct pincache_stats pincache_stats_t;

// Receives one statistic from pincache_list_stats(). `name` is valid during the call.
typedef void (*pincache_stat_fn)(void *context, const char *name, uint64_t value);

// One registration. Only the library fills one in, so later versions may add fields at the end.
struct pincache_entry {
    // These five are as in pincache_request_t.
    void *addr;
    size_t len;
    uint32_t access;
    uint32_t memory;
    uint32_t device;
    // One of PINCACHE_ENTRY_*.
    uint32_t status;
};

typedef struct pincache_entry pincache_entry_t;

// Receives one entry from pincache_list_entries(). It may call the cache.
typedef void (*pincache_entry_fn)(void *context, const pincache_entry_t *entry);

// A reference to the limits and the eviction order that some caches share. Any number of threads may use
// it at once. It and its caches may be freed in any order. It and its functions are since 0.2.0.
typedef struct pincache_budget pincache_budget_t;

// The settings of these names. UINT64_MAX is unlimited, or off. Where a hard limit is lower than its soft
// one, that is in force. Later versions may add fields at the end.
struct pincache_limits {
    uint64_t max_bytes;
    uint64_t max_regions;
    uint64_t max_idle_regions;
    uint64_t hard_max_bytes;
    uint64_t hard_max_regions;
    uint64_t max_device_bytes;
    uint64_t max_entry_bytes;
    uint64_t idle_timeout_nanoseconds;
};

typedef struct pincache_limits pincache_limits_t;

// Something that deserves a line in the program's log. What does not apply is 0 or NULL. Only the library
// fills one in, so later versions may add fields at the end.
struct pincache_notice {
    // One of PINCACHE_NOTICE_*. Later versions may add more.
    uint32_t kind;
    // The negative errno of the callback or of the file.
    int error;
    // That line, with no newline.
    const char *message;
    // The range that is still registered.
    void *addr;
    size_t len;
    // The old and the new monitor, as pincache_monitor() names them.
    const char *old_monitor;
    const char *new_monitor;
};

typedef struct pincache_notice pincache_notice_t;

// Receives a notice, which is valid during the call.
typedef void (*pincache_notice_fn)(void *context, const pincache_notice_t *notice);

// What to report under one name. Either of the two may be NULL. It never grows.
struct pincache_metrics_source {
    // The value of the label `cache` or `budget`. The same for two caches, or two budgets, gives -EINVAL.
    const char *name;
    const pincache_t *cache;
    const pincache_budget_t *budget;
};

typedef struct pincache_metrics_source pincache_metrics_source_t;

// One setting. Only the library fills one in, so later versions may add fields at the end.
struct pincache_setting {
    // Its name for pincache_config_set().
    const char *name;
    // What it does and which values it takes, in words for a person.
    const char *summary;
    const char *values;
    // As pincache_config_set() takes it, or NULL if it depends on the machine.
    const char *default_value;
    // PINCACHE_SETTING_* bits.
    uint32_t flags;
};

typedef struct pincache_setting pincache_setting_t;

// Receives one setting from pincache_list_settings(). It and its strings are valid during the call.
typedef void (*pincache_setting_fn)(void *context, const pincache_setting_t *setting);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a configuration with nothing set. It may create any number of caches. NULL if there is no
// memory.
pincache_config_t *pincache_config_new(void);

// Sets one setting, which then takes precedence over the variable `PINCACHE_<NAME>`.
//
// The value is text, such as "512M", "unlimited", "30s" or "off". pincache_list_settings() tells the
// names, and what each takes. An unknown name or a bad value gives -EINVAL and changes nothing.
int pincache_config_set(pincache_config_t *config,
                        const char *name,
                        const char *value);

// Makes the caches created from `config` share the limits and the eviction order of `cache`.
//
// Exhaustion in one then evicts from the others, on the thread that met it. Do not also set a
// limit or idle_timeout in `config`. The caches may be destroyed in any order.
int pincache_config_share_budget(pincache_config_t *config, const pincache_t *cache);

// Frees a configuration. Caches created from it are not affected.
void pincache_config_free(pincache_config_t *config);

// Creates a cache that registers with `reg` and deregisters with `dereg`, passing both `context`.
//
// `config` and `context` may be NULL; no configuration means the defaults. Gives -EINVAL for
// contradictory settings or a bad PINCACHE_* variable, and -ENOTSUP if the monitor that was asked
// for by name cannot work in this process.
int pincache_create(const pincache_config_t *config,
                    pincache_register_fn reg,
                    pincache_deregister_fn dereg,
                    void *context,
                    pincache_t **cache);

// Deregisters everything and frees the cache. No callback runs after it returns.
//
// No other call on this cache may be in progress or follow, pincache_invalidate() included: stop
// your hook from reaching the cache first.
//
// -EIO means that the cache is gone, but `dereg` failed at some time in its life. After any other
// failure the cache is as it was: -EBUSY while a registration is held or a request is
// pending, -EDEADLK inside a callback. Prefetches are no obstacle.
int pincache_destroy(pincache_t *cache);

// Reports that the pages of a range are about to go, so that no later request gets their keys.
//
// Holders keep their registrations until they release them. This call does not allocate, lock,
// wait or run a callback, so it is safe in a signal handler and inside free(). With
// monitor=external it is how the cache learns of every unmap.
void pincache_invalidate(pincache_t *cache, void *addr, size_t len);

// Deregisters the least recently used idle registration of the cache's budget, or gives -ENOENT.
int pincache_evict_one(pincache_t *cache);

// Deregisters everything that is not held, and returns how many registrations that was.
size_t pincache_flush(pincache_t *cache);

// Deregisters what was invalidated and is not held, and returns how many registrations that was.
//
// That includes device allocations which have been freed. The reaper does this too, a little later.
size_t pincache_collect(pincache_t *cache);

// Takes a hold on a registration that covers the range, and registers one if the cache has none.
//
// `flags` has PINCACHE_FLAG_* bits, but not both BYPASS and PERSISTENT. Each success needs one pincache_release(). A key with remote
// rights stays valid for peers after its release: see PINCACHE_FLAG_BYPASS and pincache_revoke().
//
// - -EINVAL: a length of 0, a range that wraps, or an unknown bit in `access` or `flags`.
//   With single_thread=on, also a miss on another thread.
// - -E2BIG: longer than max_registration. See pincache_register_pieces().
// - -EFAULT: the cache found that the range is not mapped.
// - -ENOMEM, or the callback's -ENOSPC or -EAGAIN: exhausted, with nothing left to evict.
//   pincache_last_error_is_transient() tells whether releasing other holds can help.
// - -EDEADLK: called from inside a callback of this cache, or of one that shares its budget.
// - Any other code is a callback's.
int pincache_register(pincache_t *cache,
                      void *addr,
                      size_t len,
                      uint32_t access,
                      uint32_t flags,
                      pincache_reg_t **reg);

// Like pincache_register(), with an `argument` for the register callback. A hit ignores it, so it must
// not change what a key is good for. Since 0.2.0.
int pincache_register_with(pincache_t *cache,
                           void *addr,
                           size_t len,
                           uint32_t access,
                           uint32_t flags,
                           void *argument,
                           pincache_reg_t **reg);

// Like pincache_register(), but never registers: gives -ENOENT if the cache has nothing that fits.
int pincache_find(pincache_t *cache, void *addr, size_t len, uint32_t access, pincache_reg_t **reg);

// Takes another hold on the registration of `reg`, even if no new request would get it any more.
//
// It takes no lock, and needs a pincache_release() of its own. Gives -EOVERFLOW for a registration
// that has two million holds. In a forked child it succeeds, and like a release has no effect. Since 0.2.0.
int pincache_hold(pincache_t *cache,
                  const pincache_reg_t *reg,
                  pincache_reg_t **another);

// Gives up one hold, from any thread. It may run the deregister callback.
void pincache_release(pincache_t *cache, pincache_reg_t *reg);

// Like pincache_release(), but never runs the deregister callback. What is to be deregistered counts
// against the limits until the reaper, a miss or pincache_collect() has done that. Since 0.2.0.
void pincache_release_later(pincache_t *cache,
                            pincache_reg_t *reg);

// What the register callback stored in `*handle`.
void *pincache_handle(const pincache_reg_t *reg);

// The start of the registered range, which may be wider than the request.
void *pincache_reg_addr(const pincache_reg_t *reg);

// The length of the registered range.
size_t pincache_reg_len(const pincache_reg_t *reg);

// The registration's PINCACHE_ACCESS_* bits, which may be more than were asked for.
uint32_t pincache_reg_access(const pincache_reg_t *reg);

// 1 if a page of the registered range has been unmapped, discarded or invalidated, as far as the
// monitor sees, or another holder has revoked the registration. Otherwise 0. Since 0.2.0.
//
// That page need not be one that this holder asked for. A freed device allocation shows only once a
// request, pincache_collect() or the reaper has asked about it.
uint32_t pincache_reg_has_lost_pages(const pincache_reg_t *reg);

// Registers a list of buffers, a buffer above max_registration, or a buffer with several caches.
//
// It cuts the buffers where max_registration or allow_overlaps=off needs that. Pieces of 4 MiB or more
// are faulted in on several threads, and registered on those too unless the reaper is off. It fails as
// pincache_register() does, and then holds nothing. Since 0.2.0.
int pincache_register_pieces(const pincache_buffer_t *buffers,
                             size_t count,
                             uint32_t access,
                             uint32_t flags,
                             void *argument,
                             pincache_pieces_t **pieces);

// How many pieces there are. Since 0.2.0.
size_t pincache_pieces_count(const pincache_pieces_t *pieces);

// The piece with this index, or NULL after the last. It is valid until the pieces are released.
// Since 0.2.0.
const pincache_piece_t *pincache_pieces_get(const pincache_pieces_t *pieces, size_t index);

// Releases each piece as pincache_release() does, and frees `pieces`. Since 0.2.0.
void pincache_pieces_release(pincache_pieces_t *pieces);

// The same, as pincache_release_later() does. Since 0.2.0.
void pincache_pieces_release_later(pincache_pieces_t *pieces);

// Like pincache_register_with(), but never runs the register or deregister callback, nor waits for one.
//
// A hit gives 0 and `*reg`. A miss is left to a thread of the cache's own, and gives -EINPROGRESS and
// `*pending`. To prefetch, pass NULL for both. With single_thread=on a miss gives -EINVAL. Since 0.2.0.
int pincache_begin(pincache_t *cache,
                   void *addr,
                   size_t len,
                   uint32_t access,
                   uint32_t flags,
                   void *argument,
                   pincache_reg_t **reg,
                   pincache_pending_t **pending);

// Is to pincache_register_pieces() what pincache_begin() is to pincache_register_with(). The array is not
// needed after the call. Since 0.2.0.
int pincache_begin_pieces(const pincache_buffer_t *buffers,
                          size_t count,
                          uint32_t access,
                          uint32_t flags,
                          void *argument,
                          pincache_pieces_t **pieces,
                          pincache_pending_t **pending);

// Gives 0 once the request has ended, well or not, and -ETIMEDOUT until then.
//
// A `timeout_ms` of 0 polls, and a negative one waits without limit. Inside a callback it only polls.
// Since 0.2.0.
int pincache_pending_wait(const pincache_pending_t *pending,
                          int timeout_ms);

// Adds 1 to the eventfd `fd` when the request has ended, or at once if it has.
//
// Many requests may share one descriptor. Keep it open until `pending` has been taken or freed. A second
// call replaces the first. Since 0.2.0.
int pincache_pending_notify(pincache_pending_t *pending,
                            int fd);

// Gives the result of a pincache_begin(), as pincache_register() would, and waits for it if need be.
//
// It frees `pending` whether or not the request succeeded, unless an argument is invalid. Since 0.2.0.
int pincache_pending_take(pincache_pending_t *pending,
                          pincache_reg_t **reg);

// The same for a pincache_begin_pieces(). Since 0.2.0.
int pincache_pending_take_pieces(pincache_pending_t *pending, pincache_pieces_t **pieces);

// Gives a request up, without waiting or running a callback. Only its waiting for room ends: it goes on
// as a prefetch, so the register callback may still get its `argument`. The buffer may be freed.
// Since 0.2.0.
void pincache_pending_free(pincache_pending_t *pending);

// Releases the hold `reg`, and retires its registration so that no later request gets it.
//
// Other holders keep it until they release it. Other registrations of the same memory are not
// affected. On failure `reg` is still held. It may run the deregister callback, unless you keep a second
// hold and then give that to pincache_release_later().
int pincache_revoke(pincache_t *cache,
                    pincache_reg_t *reg,
                    pincache_revocation_t **revocation);

// Waits until the deregister callback has returned for the revoked registration.
//
// A `timeout_ms` of 0 polls, and a negative one waits without limit. Gives -ETIMEDOUT while the key
// still exists, and -EIO if the callback failed, in which case the key may still work.
int pincache_revocation_wait(const pincache_revocation_t *revocation, int timeout_ms);

// Like pincache_pending_notify(), for the end of a revocation. No other thread may use it meanwhile.
// Since 0.2.0.
int pincache_revocation_notify(pincache_revocation_t *revocation,
                               int fd);

// Frees a revocation, finished or not. The registration stays retired.
void pincache_revocation_free(pincache_revocation_t *revocation);

// Teaches the caches created from `config` about device memory, which no monitor sees being freed.
//
// They call `query` on each miss, register a device allocation whole if they can, and check its id on
// each hit and each find. pincache_collect() and the reaper call it to find freed allocations. Hits on host memory do not call it. `context` may be NULL.
int pincache_config_set_device_memory(pincache_config_t *config,
                                      pincache_allocation_fn query,
                                      void *context);

// Like pincache_config_set_device_memory(), with a query that asks the CUDA driver.
//
// It loads and initialises the driver now. Gives -ENODEV and changes nothing if there is no driver,
// one older than CUDA 11.7, or no GPU. Later, a request gives -EIO if the driver fails or the memory
// is managed, since managed pages migrate.
int pincache_config_use_cuda(pincache_config_t *config);

// Reads the statistics. It walks every entry, which pincache_get_counters() does not.
//
// Pass `sizeof *stats` as `size`. Exactly that much is written, and fields that this library does
// not know are zero, so a program and a library of different versions agree.
int pincache_get_stats(const pincache_t *cache, pincache_stats_t *stats, size_t size);

// Like pincache_get_stats(), but `held`, `idle`, `dead` and `uncached` are zero. It takes no lock, and its
// time does not depend on the number of entries. Since 0.2.0.
int pincache_get_counters(const pincache_t *cache,
                          pincache_stats_t *stats,
                          size_t size);

// Reads the statistics, then calls `visit` on this thread for each, with the name and in the order that
// print_stats gives it. Later versions may add some at the end. `context` may be NULL. Since 0.2.0.
int pincache_list_stats(const pincache_t *cache,
                        pincache_stat_fn visit,
                        void *context);

// Takes a snapshot of the entries, then calls `visit` for each on this thread.
int pincache_list_entries(const pincache_t *cache, pincache_entry_fn visit, void *context);

// The monitor in force, as a string that is never freed: "hooks+userfaultfd", "userfaultfd",
// "hooks", "external", or "none" when nothing can watch and so nothing is left pinned.
const char *pincache_monitor(const pincache_t *cache);

// Says why that monitor is in force. Like snprintf(), it writes at most `size` bytes, ends them with
// a null byte, and returns the length of the whole text. `buffer` may be NULL to get just that.
size_t pincache_monitor_reason(const pincache_t *cache,
                               char *buffer,
                               size_t size);

// The library's version, such as "0.1.0".
const char *pincache_version(void);

// Tells whether pincache_register() would hit just now: `*reason` gets one of PINCACHE_MISS_*. `text`, unless it
// is NULL, gets as much as fits in `size` bytes of why and what to change, and a null byte. 1,024 are enough.
//
// It registers nothing and counts nothing. It fails where that call would without trying. Since 0.2.0.
int pincache_explain(const pincache_t *cache,
                     void *addr,
                     size_t len,
                     uint32_t access,
                     uint32_t flags,
                     uint32_t *reason,
                     char *text,
                     size_t size);

// Makes a budget with no cache, from the settings in `config` that belong to one, and process_budget.
// `config` may be NULL.
int pincache_budget_create(const pincache_config_t *config,
                           pincache_budget_t **budget);

// Gives a new reference to the budget of `cache`.
int pincache_get_budget(const pincache_t *cache, pincache_budget_t **budget);

// Like pincache_config_share_budget(), for the budget itself.
int pincache_config_set_budget(pincache_config_t *config, const pincache_budget_t *budget);

// Reads the limits, whether they come from code, the environment or the defaults. `size` is as in
// pincache_get_stats().
int pincache_budget_get_limits(const pincache_budget_t *budget,
                               pincache_limits_t *limits,
                               size_t size);

// Changes one limit while the caches are in use. `name` and `value` are as in pincache_config_set().
//
// It deregisters what is idle beyond the new limit before it returns, so it runs the callbacks of the
// budget's caches. Those of a single_thread cache wait for their thread. What is held beyond it stays valid,
// and goes at its release. Gives -EDEADLK inside one of those callbacks, and -EINVAL for a setting of a cache,
// a soft limit above its hard one, or an idle_timeout where a cache has no reaper. Nothing has changed then.
int pincache_budget_set(pincache_budget_t *budget,
                        const char *name,
                        const char *value);

// Like pincache_get_counters(), for the totals of all the caches that the budget has had. `peak_bytes` is
// that of the budget as a whole. It takes the budget's lock for a moment.
int pincache_budget_get_counters(const pincache_budget_t *budget,
                                 pincache_stats_t *stats,
                                 size_t size);

// Frees this reference.
void pincache_budget_free(pincache_budget_t *budget);

// Has the caches created from `config` call `notify` with each notice. `context` may be NULL.
//
// It is a callback like the other two, and never runs inside free() or a hit. A change of monitor, or the
// end of a trace, is told by the next miss or pincache_collect(), or by the reaper. Since 0.2.0.
int pincache_config_on_notice(pincache_config_t *config,
                              pincache_notice_fn notify,
                              void *context);

// Writes the statistics of `count` sources as one page in Prometheus' text format, version 0.0.4.
//
// `buffer`, unless it is NULL, gets as much as fits in `size` bytes, and a null byte. `*length` gets the length
// of the whole page, so it is complete if that is less than `size`. Since 0.2.0.
int pincache_format_metrics(const pincache_metrics_source_t *sources,
                            size_t count,
                            char *buffer,
                            size_t size,
                            size_t *length);

// Calls `visit` on this thread for each setting of this version. `context` may be NULL. Since 0.2.0.
int pincache_list_settings(pincache_setting_fn visit,
                           void *context);

// The message of the latest call that failed on this thread, or "" if none has.
//
// It stays valid until another call fails on this thread. -ENOENT from pincache_find() and
// pincache_evict_one(), -EINPROGRESS, and -ETIMEDOUT from pincache_pending_wait() are answers, not
// failures, and leave the message as it was.
const char *pincache_last_error(void);

// 1 if the latest call that failed on this thread was a request that may succeed once other holds of its
// budget have been released. 0 if it can never fit or there are none, and for any other failure. Since 0.2.0.
uint32_t pincache_last_error_is_transient(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINCACHE_H */
