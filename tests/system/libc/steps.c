/*
 * Starts a cache and the real libraries that patch libc, in the order that the arguments give.
 *
 *   no-userfaultfd   blocks it, as a container would
 *   create           makes the cache, on real pins
 *   unmonitored      the same with no monitor: the control, whose keys must go stale
 *   ucx, openmpi     load the library from the search path, start its hooks, and listen to them
 *   mpich            loads it and calls MPI_Init, and listens to its UCX; mpich-stop calls MPI_Finalize
 *   libfabric        starts its hooks, as its first domain would; libfabric-stop ends them
 *   count            no wrapper has a `syscall` instruction left to run, and each had one before
 *
 * After each step that follows `create`, the cache must be on the best rung, hit, and never be stale,
 * and the library that patched last must hear of an unmap.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/shm.h>

#include "ring.h"

enum { PAGES = 4 };

static struct ring ring;
static pincache_t *cache;
static const char *rung = "hooks+userfaultfd";
static int peer_listens;
/* A peer clears it when it reports this address as unmapped. */
static const void *volatile awaited;

static void heard(const void *addr)
{
    if (addr == awaited)
        awaited = NULL;
}

static void *symbol(const char *library, const char *name)
{
    void *handle = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
    CHECK(handle && dlsym(handle, name));
    return dlsym(handle, name);
}

static void on_ucx_event(int type, void **event, void *context)
{
    (void) type, (void) context;
    heard(event[0]);
}

static void start_ucx(void)
{
    enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };
    signed char (*subscribe)(int, int, void *, void *) = symbol("libucs.so.0", "ucm_set_event_handler");
    CHECK_OK(subscribe(UCM_EVENT_VM_UNMAPPED, 0, on_ucx_event, NULL));
    peer_listens = 1;
}

static void start_mpich(void)
{
    /* UCX would otherwise listen on the network. */
    CHECK_OK(setenv("UCX_TLS", "self,sm", 1));
    int (*init)(int *, char ***) = symbol("libmpich.so.12", "MPI_Init");
    CHECK_OK(init(NULL, NULL));
    /* An MPICH that left libc alone would prove nothing. */
    const unsigned char *code = symbol("libc.so.6", "munmap");
    CHECK(code[0] == 0xe9 /* jmp */ || code[0] == 0x48 /* movabs */);
    start_ucx();
}

static void stop_mpich(void)
{
    int (*finalize)(void) = symbol("libmpich.so.12", "MPI_Finalize");
    CHECK_OK(finalize());
}

static void on_openmpi_event(void *addr, size_t len, void *context, _Bool from_alloc)
{
    (void) len, (void) context, (void) from_alloc;
    heard(addr);
}

static void start_openmpi(void)
{
    const char *opal = "libopen-pal.so";
    int (*init)(int *, char ***) = symbol(opal, "opal_init");
    int (*open_framework)(void *, int) = symbol(opal, "mca_base_framework_open");
    int (*subscribe)(void *, void *) = symbol(opal, "opal_mem_hooks_register_release");
    CHECK_OK(init(NULL, NULL));
    CHECK_OK(open_framework(symbol(opal, "opal_memory_base_framework"), 0));
    CHECK_OK(subscribe(on_openmpi_event, NULL));
    peer_listens = 1;
}

#ifdef WITH_LIBFABRIC
/*
 * Only providers for RDMA cards start libfabric's hooks. So their object file is linked in from the
 * static library, and this stands in for the rest of it.
 */
extern struct monitor {
    void *list_and_interface[3], *init, *cleanup;
    int (*start)(struct monitor *);
    void (*stop)(struct monitor *);
} *memhooks_monitor;

pthread_rwlock_t mm_list_rwlock = PTHREAD_RWLOCK_INITIALIZER;
pthread_mutex_t mm_lock = PTHREAD_MUTEX_INITIALIZER;
char core_prov[256];
void fi_log(void) {}
int fi_log_enabled(void) { return 0; }
const char *fi_strerror(void) { return ""; }
void ofi_monitor_init(void) {}
void ofi_monitor_cleanup(void) {}

void ofi_monitor_notify(void *monitor, const void *addr, size_t len)
{
    (void) monitor, (void) len;
    heard(addr);
}

static void start_libfabric(void)
{
    CHECK_OK(memhooks_monitor->start(memhooks_monitor));
    peer_listens++;
}

static void stop_libfabric(void)
{
    memhooks_monitor->stop(memhooks_monitor);
    peer_listens--;
}
#endif

static void block_userfaultfd(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 2, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0xAA00 /* USERFAULTFD_IOC_NEW */, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
    rung = "hooks";
}

static void create_with(const char *monitor)
{
    ring_open(&ring);
    pincache_config_t *config = pincache_config_new();
    CHECK_OK(pincache_config_set(config, "monitor", monitor));
    CHECK_OK(pincache_create(config, ring_pin, ring_unpin, &ring, &cache));
    pincache_config_free(config);
}

static void create(void) { create_with("auto"); }
static void create_unmonitored(void) { create_with(rung = "external"); }

static void count_syscall_instructions(void)
{
    static const char *const names[] = {"mmap", "munmap", "mremap", "madvise",
                                        "brk",  "shmat",  "shmdt",  "remap_file_pages"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const void *code = symbol("libc.so.6", names[i]);
        Dl_info library;
        const ElfW(Sym) *entry;
        CHECK(dladdr1(code, &library, (void **) &entry, RTLD_DL_SYMENT));
        CHECK_EQ(memmem(code, entry->st_size, "\x0f\x05", 2) != NULL, cache == NULL);
    }
}

/* Whether a new byte in the buffer's second page arrives through the cache's registration. */
static int is_fresh(char *buffer)
{
    static char mark;
    pincache_reg_t *reg;
    buffer[PAGE] = ++mark;
    CHECK_OK(pincache_register(cache, buffer, PAGES * PAGE, 0, 0, &reg));
    char moved = ring_read_byte(&ring, pincache_handle(reg), buffer + PAGE);
    pincache_release(cache, reg);
    return moved == mark;
}

/* Fills a hole unseen, so that only what made it can be noticed. */
static void refill(char *addr, size_t len)
{
    register long flags __asm__("r10") = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    register long fd __asm__("r8") = -1, offset __asm__("r9") = 0;
    long result = SYS_mmap;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(addr), "S"(len), "d"(PROT_READ | PROT_WRITE), "r"(flags), "r"(fd), "r"(offset)
                     : "rcx", "r11", "memory");
    CHECK_PTR(result, addr);
}

enum way { UNMAP, MAP_OVER, DISCARD, SHRINK, ATTACH, WAYS };

static void replace(enum way way, char *buffer)
{
    char *rest = buffer + PAGE;
    size_t len = (PAGES - 1) * PAGE;
    int segment;
    switch (way) {
    case UNMAP:
        awaited = rest;
        CHECK_OK(munmap(rest, len));
        CHECK_EQ(awaited == NULL, peer_listens > 0);
        refill(rest, len);
        break;
    case MAP_OVER: map_pages_at(rest, PAGES - 1); break;
    case DISCARD: CHECK_OK(madvise(rest, len, MADV_DONTNEED)); break;
    case SHRINK:
        CHECK_PTR(mremap(buffer, PAGES * PAGE, PAGE, 0), buffer);
        refill(rest, len);
        break;
    default:
        segment = shmget(IPC_PRIVATE, len, 0600);
        CHECK_PTR(shmat(segment, rest, SHM_REMAP), rest);
        CHECK_OK(shmctl(segment, IPC_RMID, NULL));
    }
}

static void check_cache(void)
{
    int is_monitored = strcmp(rung, "external") != 0;
    printf("on %s\n", pincache_monitor(cache));
    CHECK_OK(strcmp(pincache_monitor(cache), rung));
    for (enum way way = 0; way < WAYS; way++) {
        char *buffer = map_pages(PAGES);
        CHECK(is_fresh(buffer));
        int pins = ring.pins;
        CHECK(is_fresh(buffer));
        CHECK_EQ(ring.pins, pins);
        replace(way, buffer);
        CHECK_EQ(is_fresh(buffer), is_monitored);
    }

    sbrk(-(uintptr_t) sbrk(0) % PAGE);
    char *heap = sbrk(PAGES * PAGE);
    CHECK(is_fresh(heap));
    CHECK_PTR(sbrk(-PAGES * PAGE), heap + PAGES * PAGE);
    CHECK_PTR(sbrk(PAGES * PAGE), heap);
    CHECK_EQ(is_fresh(heap), is_monitored);
}

static const struct step {
    const char *name;
    void (*run)(void);
} steps[] = {
    {"no-userfaultfd", block_userfaultfd},
    {"create", create},
    {"unmonitored", create_unmonitored},
    {"ucx", start_ucx},
    {"openmpi", start_openmpi},
    {"mpich", start_mpich},
    {"mpich-stop", stop_mpich},
#ifdef WITH_LIBFABRIC
    {"libfabric", start_libfabric},
    {"libfabric-stop", stop_libfabric},
#endif
    {"count", count_syscall_instructions},
};

int main(int argc, char **argv)
{
    /* With this much to spare, malloc leaves the end of the heap to the checks. */
    CHECK(mallopt(M_TOP_PAD, 64 << 20) && mallopt(M_MMAP_THRESHOLD, 16 << 20));
    void *volatile spare = malloc(8 << 20);
    free(spare);
    for (int i = 1; i < argc; i++) {
        const struct step *step = steps;
        while (strcmp(step->name, argv[i]) != 0)
            CHECK(++step < steps + sizeof steps / sizeof *steps);
        printf("%s\n", step->name);
        step->run();
        if (cache)
            check_cache();
    }
    CHECK_OK(pincache_destroy(cache));
    CHECK_EQ(ring.unpins, ring.pins);
    return 0;
}
