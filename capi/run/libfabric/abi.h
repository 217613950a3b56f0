/* As much of libfabric's binary interface as the layer needs. tests/layouts.c checks it against the headers. */
#ifndef RUN_LIBFABRIC_ABI_H
#define RUN_LIBFABRIC_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FABRIC_CLASS_MEM_MONITOR = 23 };
/* The first that can import a monitor. */
enum { FABRIC_VERSION = 1 << 16 | 13 };

struct fabric_fid {
    size_t fclass;
    void *context;
    struct fabric_ops *ops;
};

/* Its first fields. */
struct fabric_ops {
    size_t size;
    int (*close)(struct fabric_fid *);
    int (*bind)(struct fabric_fid *, struct fabric_fid *, uint64_t flags);
};

struct fabric_monitor {
    struct fabric_fid fid;
    const struct fabric_monitor_ops *export_ops;
    const struct fabric_notify_ops *import_ops;
};

struct fabric_monitor_ops {
    size_t size;
    int (*start)(struct fabric_monitor *);
    void (*stop)(struct fabric_monitor *);
    int (*subscribe)(struct fabric_monitor *, const void *addr, size_t len);
    void (*unsubscribe)(struct fabric_monitor *, const void *addr, size_t len);
    bool (*valid)(struct fabric_monitor *, const void *addr, size_t len);
};

struct fabric_notify_ops {
    size_t size;
    void (*notify)(struct fabric_monitor *, const void *addr, size_t len);
};

#endif
