/* Plays a transport inside a real Open MPI process. The argument names the scenario. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <mpi.h>
#include <pthread.h>

#include "transport.h"

extern struct abi_class opal_mutex_t_class;

#ifdef PRETEND_VERSION
const char opal_version_string[] = PRETEND_VERSION;
#endif

static char *memory;

static void users_share_one_registration(struct transport *t)
{
    enum { USERS = 100 };
    struct pinned *users[USERS];
    int pins = t->ring.pins;
    for (int i = 0; i < USERS; i++) {
        users[i] = hold(t, memory + i, 1, 0, 0);
        CHECK_PTR(users[i], users[0]);
    }
    for (int i = 0; i < USERS; i++) {
        CHECK(!t->rcache->evict(t->rcache));
        release(t, users[i]);
    }
    CHECK_EQ(t->ring.pins, pins + 1);
    if (live(t))
        CHECK_EQ(t->rcache->deregister(t->rcache, &users[0]->base), ABI_ERR_BAD_PARAM);
}

static void rights_and_flags_reach_the_transport(struct transport *t)
{
    for (int32_t rights = 0; rights <= 0xf; rights++) {
        struct pinned *pinned = hold(t, memory, 1, ABI_FLAG_BYPASS, rights);
        CHECK_EQ(pinned->access_flags, rights);
        release(t, pinned);
    }
    /* None of these outlives its user, and only the persistent one is shared meanwhile. */
    const uint32_t flags[] = {ABI_FLAG_BYPASS, ABI_FLAG_PERSIST, ABI_FLAG_ACCELERATOR_MEMORY, 0x1000};
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++) {
        struct pinned *pinned = hold(t, memory, 1, flags[i], 0);
        CHECK_EQ(pinned->flags, flags[i]);
        CHECK_EQ(is_cached(t, memory), flags[i] == ABI_FLAG_PERSIST);
        release(t, pinned);
        CHECK_EQ(live(t), 0);
    }
}

static void failures_come_back_and_exhaustion_evicts(struct transport *t)
{
    struct abi_registration *reg;
    t->keys = 1;
    use(t, memory);
    t->result = -13;
    CHECK_EQ(t->rcache->register_range(t->rcache, memory + 2 * PAGE, 1, 0, 0, &reg), -13);
    CHECK_EQ(t->rcache->register_range(t->rcache, NULL, 0, 0, 0, &reg), -13);
    char *hole = map_pages(1);
    CHECK_OK(munmap(hole, PAGE));
    CHECK_EQ(t->rcache->register_range(t->rcache, hole, 1, 0, 0, &reg), -13);
    CHECK(!reg && is_cached(t, memory));
    t->result = 0;

    struct pinned *held = hold(t, memory + 2 * PAGE, 1, 0, 0);
    CHECK_EQ(t->rcache->register_range(t->rcache, memory, 1, 0, 0, &reg), ABI_ERR_OUT_OF_RESOURCE);
    release(t, held);
    t->keys = 0;
}

static void leave_pinned_on(struct transport *t)
{
    rights_and_flags_reach_the_transport(t);
    users_share_one_registration(t);
    CHECK(is_cached(t, memory) && t->rcache->evict(t->rcache) && live(t) == 0);
    failures_come_back_and_exhaustion_evicts(t);

    /* Unmapping a held range ends the process under grdma. Finalize takes back what is still held. */
    struct pinned *held = hold(t, memory, PAGE, 0, 0);
    CHECK_OK(munmap(memory, PAGE));
    CHECK(!is_cached(t, memory));
    CHECK_EQ(ring_read_byte(&t->ring, held->slot, memory), 0);
}

static void leave_pinned_off(struct transport *t)
{
    users_share_one_registration(t);
    CHECK_EQ(live(t), 0);

    /* No wider registration keeps pages pinned after their user has left. */
    struct pinned *left = hold(t, memory, 2 * PAGE, 0, 0);
    struct pinned *stays = hold(t, memory + PAGE, 2 * PAGE, 0, 0);
    release(t, left);
    CHECK(!is_cached(t, memory));
    release(t, stays);
}

/* Run with a limit of one region. */
static void named_caches(struct transport *t)
{
    struct transport namesake = {0}, stranger = {0};
    CHECK(transport_open(&namesake, "test") && transport_open(&stranger, "other"));
    use(t, memory);
    use(&stranger, memory);
    CHECK_EQ(live(t), 1);
    use(&namesake, memory);
    CHECK(live(t) == 0 && live(&namesake) == 1 && live(&stranger) == 1);
    transport_close(&namesake);
    transport_close(&stranger);
}

enum { SHARERS = 12, TRAYS = 4, EXCHANGES = 20000 };
static struct pinned *_Atomic trays[TRAYS];
static pthread_barrier_t all_sharers;

/* Leaves its own hold on a tray, and releases the one that it finds there. */
static void *exchange_holds(void *argument)
{
    struct transport *t = argument;
    pthread_barrier_wait(&all_sharers);
    for (int i = 0; i < EXCHANGES; i++) {
        struct pinned *pinned = hold(t, memory + i % 2 * 2 * PAGE, 1, 0, 0);
        if (i % 3)
            pinned = atomic_exchange(&trays[i / 2 % TRAYS], pinned);
        /* Entries die while they are held, so that a hold released too soon frees a key in use. */
        if (i % 500 == 0)
            t->rcache->invalidate_range(t->rcache, memory, 4 * PAGE);
        if (pinned) {
            CHECK(t->ring.taken[(uintptr_t) pinned->slot]);
            release(t, pinned);
        }
    }
    return NULL;
}

static void exchange_on_many_threads(struct transport *t)
{
    pthread_t threads[SHARERS];
    for (int i = 0; i < SHARERS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, exchange_holds, t));
    for (int i = 0; i < SHARERS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));
}

static void holds_change_threads(struct transport *t)
{
    CHECK_OK(pthread_barrier_init(&all_sharers, NULL, SHARERS));
    exchange_on_many_threads(t);
    while (t->rcache->evict(t->rcache))
        ;
    CHECK(live(t) > 0);
    for (int i = 0; i < TRAYS; i++)
        release(t, atomic_exchange(&trays[i], NULL));
    while (t->rcache->evict(t->rcache))
        ;
    CHECK_EQ(live(t), 0);
    /* Finalize takes back the holds of threads that have ended. */
    exchange_on_many_threads(t);
}

static _Thread_local long locks_taken;

/* The program is linked with -rdynamic, so the component's calls arrive here. */
int pthread_mutex_lock(pthread_mutex_t *mutex)
{
    static int (*_Atomic next)(pthread_mutex_t *);
    if (!next)
        next = dlsym(RTLD_NEXT, "pthread_mutex_lock");
    locks_taken++;
    return next(mutex);
}

static void count_locks_of_hits(struct transport *t)
{
    use(t, memory);
    long before = locks_taken;
    for (int i = 0; i < 100; i++)
        use(t, memory);
    printf("locks: %ld.\n", locks_taken - before);
}

/* Run with an idle timeout, which only the reaper can keep. */
static void idle_entries_go(struct transport *t)
{
    use(t, memory);
    while (live(t) > 0)
        usleep(1000);
}

static int print_library(struct dl_phdr_info *object, size_t size, void *unused)
{
    (void) size, (void) unused;
    char path[PATH_MAX];
    if (strstr(object->dlpi_name, "/libpincache.so") && realpath(object->dlpi_name, path))
        printf("library: %s\n", path);
    return 0;
}

static void hit_once(struct transport *t)
{
    use(t, memory);
    use(t, memory);
    CHECK_EQ(t->ring.pins, 1);
    dl_iterate_phdr(print_library, NULL);
}

static struct abi_module *_Atomic victim;

static void *invalidate_victim(void *unused)
{
    for (struct abi_module *module; (module = victim);)
        CHECK_OK(module->invalidate_range(module, memory, PAGE));
    return unused;
}

/* Calls the component directly: Open MPI's list of modules is itself unsafe against its hook. */
static void hooks_race_with_finalize(struct transport *t)
{
    struct abi_module *first = victim = t->rcache;
    enum { THREADS = 4, ROUNDS = 100 };
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, invalidate_victim, NULL));
    for (int i = 0; i < ROUNDS; i++) {
        struct abi_resources resources = resources_of(t, "test");
        CHECK(victim = t->rcache = first->component->init(&resources));
        use(t, memory);
        /* The pauses let the threads into this cache, and on before another takes its memory. */
        usleep(1000);
        t->rcache->finalize(t->rcache);
        usleep(1000);
        CHECK_EQ(live(t), 0);
    }
    victim = NULL;
    for (int i = 0; i < THREADS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));
    t->rcache = first;
}

static const struct {
    const char *name;
    void (*run)(struct transport *);
} scenarios[] = {
    {"leave-pinned-on", leave_pinned_on},
    {"leave-pinned-off", leave_pinned_off},
    {"named-caches", named_caches},
    {"holds-change-threads", holds_change_threads},
    {"locks", count_locks_of_hits},
    {"idle-entries-go", idle_entries_go},
    {"hit-once", hit_once},
    {"finalize-race", hooks_race_with_finalize},
};

int main(int argc, char **argv)
{
    CHECK_EQ(argc, 2);
    if (strcmp(argv[1], "unknown-layout") == 0)
        mca_rcache_base_registration_t_class.instance_size += 24;
    /* As on aarch64. Open MPI only allocates by it. */
    if (getenv("PRETEND_MUTEX_SIZE"))
        opal_mutex_t_class.instance_size = (size_t) atoi(getenv("PRETEND_MUTEX_SIZE"));
    int provided, ran = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    memory = map_pages(4);

    struct transport transport = {0};
    if (transport_open(&transport, "test")) {
        for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++)
            if (strcmp(argv[1], scenarios[i].name) == 0 && ++ran)
                scenarios[i].run(&transport);
        CHECK(ran);
        transport_close(&transport);
    }
    puts(ran ? "scenario passed" : "no cache");
    MPI_Finalize();
    return 0;
}
