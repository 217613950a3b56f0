/*
 * The part of Open MPI's internal interface that an rcache component touches.
 *
 * Most installations ship no developer headers (conda-forge's has none), so the layouts are stated
 * here, for 64-bit builds of 4.1 and 5.0 without --enable-debug. abi.c checks them against the
 * running Open MPI, and tests/system/host/layout.c against the headers of 4.1.
 */
#ifndef PINCACHE_OPENMPI_ABI_H
#define PINCACHE_OPENMPI_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    ABI_SUCCESS = 0,
    ABI_ERROR = -1,
    ABI_ERR_OUT_OF_RESOURCE = -2,
    ABI_ERR_BAD_PARAM = -5,
    ABI_ERR_NOT_AVAILABLE = -16,
};

enum {
    ABI_FLAG_BYPASS = 0x1,
    ABI_FLAG_PERSIST = 0x2,
    ABI_FLAG_ACCELERATOR_MEMORY = 0x8,
};

enum {
    ABI_ACCESS_LOCAL_WRITE = 0x1,
    ABI_ACCESS_REMOTE_READ = 0x2,
    ABI_ACCESS_REMOTE_WRITE = 0x4,
    ABI_ACCESS_REMOTE_ATOMIC = 0x8,
};

/* How an MCA parameter is declared. */
enum { ABI_VAR_STRING = 5, ABI_VAR_LEVEL_TUNER = 3, ABI_VAR_SCOPE_READONLY = 1 };

/* opal_class_t */
struct abi_class {
    void *unused[7];
    size_t instance_size;
};

struct abi_module;

/* mca_rcache_base_registration_t. A transport's own fields follow it. */
struct abi_registration {
    struct abi_class *class;
    int32_t object_references;
    void *free_list_item[5];
    struct abi_module *rcache;
    unsigned char *base;
    unsigned char *bound; /* the last byte */
    unsigned char *alloc_base;
    int32_t ref_count;
    uint32_t flags;
    void *rcache_context;
    /* 5.0 always has a GPU buffer id before the access flags; 4.1 has one if built for CUDA. */
    union {
        struct abi_plain_tail {
            int32_t access_flags;
            unsigned char padding[64];
        } plain;
        struct abi_gpu_tail {
            uint64_t buffer_id;
            int32_t access_flags;
            unsigned char padding[64];
        } gpu;
    } tail;
};

#define ABI_PLAIN_REGISTRATION_SIZE (sizeof(struct abi_registration) - sizeof(uint64_t))
#define ABI_GPU_REGISTRATION_SIZE sizeof(struct abi_registration)

/* mca_rcache_base_resources_t: what a transport hands over to get a module. */
struct abi_resources {
    char *cache_name;
    void *reg_data;
    size_t sizeof_reg;
    int (*register_mem)(void *reg_data, void *base, size_t size, struct abi_registration *reg);
    int (*deregister_mem)(void *reg_data, struct abi_registration *reg);
};

struct abi_version {
    int major, minor, release;
};

/* mca_rcache_base_component_t */
struct abi_component {
    struct abi_version mca_version;
    char project_name[16];
    struct abi_version project_version;
    char framework_name[32];
    struct abi_version framework_version;
    char name[64];
    struct abi_version version;
    int (*open)(void);
    int (*close)(void);
    void *query;
    int (*register_parameters)(void);
    int32_t flags;
    char reserved[28];
    char metadata[36];
    struct abi_module *(*init)(struct abi_resources *resources);
};

/* mca_rcache_base_module_t */
struct abi_module {
    struct abi_component *component;
    int (*register_range)(struct abi_module *, void *addr, size_t size, uint32_t flags,
                          int32_t access_flags, struct abi_registration **reg);
    int (*deregister)(struct abi_module *, struct abi_registration *reg);
    int (*find)(struct abi_module *, void *addr, size_t size, struct abi_registration **reg);
    int (*invalidate_range)(struct abi_module *, void *addr, size_t size);
    void (*finalize)(struct abi_module *);
    bool (*evict)(struct abi_module *);
    /* An opal_mutex_t, which is unlocked when zero. It has 64 bytes on x86-64 and 72 on aarch64. */
    uint64_t lock[9];
};

enum { ABI_NO_DEVICE = -1, ABI_ACCELERATOR_UNIFIED_MEMORY = 0x1 };

/* 5.0's opal_accelerator_base_module_t */
struct abi_accelerator {
    /* Positive for accelerator memory, 0 for host memory, and negative if it fails. */
    int (*check_addr)(const void *addr, int *device, uint64_t *flags);
    void *streams_copies_and_allocation[9];
    int (*get_address_range)(int device, const void *addr, void **base, size_t *size);
    void *host_memory_and_devices[5];
    int (*get_buffer_id)(int device, const void *addr, uint64_t *id);
};

/* Declares an MCA parameter of `component`, which Open MPI then keeps in `*value`. */
void abi_declare_parameter(struct abi_component *component, const char *name, const char *help,
                           char **value);

/* The value of `--mca rcache`, or "". */
const char *abi_rcache_selection(void);

/* Whether the running Open MPI is laid out as above. If not, says why on stderr. */
bool abi_check(void);

/* The rest may be called only after abi_check() has passed. */

/* Makes zeroed memory a valid registration object. */
void abi_construct_registration(struct abi_registration *reg);

/* Whether a registration has the `gpu` tail. */
bool abi_has_buffer_id(void);

int32_t *abi_access_flags(struct abi_registration *reg);

/* Whether Open MPI will report unmapped ranges. It decides before it creates the first module. */
bool abi_reports_unmaps(void);

/* Whether the user has turned mpi_leave_pinned off. */
bool abi_forbids_leave_pinned(void);

#endif
