/*
 * Staleness on real pins, with the library loaded at run time: alone, after dlclose, and as two
 * copies in one process. The arguments are the paths of the two copies, in the order of loading.
 */
#include <dlfcn.h>

#include "ring.h"

#define CALL(copy, function) ((__typeof__(function) *) symbol(copy, #function))

enum { PAGES = 3 };

struct copy {
    void *library;
    pincache_t *cache;
    struct ring ring;
};

static void *symbol(struct copy *copy, const char *name)
{
    void *address = dlsym(copy->library, name);
    CHECK(address);
    return address;
}

static void load(struct copy *copy, const char *path, const char *monitor)
{
    ring_open(&copy->ring);
    CHECK(copy->library = dlopen(path, RTLD_NOW | RTLD_LOCAL));
    pincache_config_t *config = CALL(copy, pincache_config_new)();
    CHECK_OK(CALL(copy, pincache_config_set)(config, "monitor", monitor));
    CHECK_OK(CALL(copy, pincache_create)(config, ring_pin, ring_unpin, &copy->ring, &copy->cache));
    CALL(copy, pincache_config_free)(config);
}

static void unload(struct copy *copy)
{
    CHECK_OK(CALL(copy, pincache_destroy)(copy->cache));
    CHECK_EQ(copy->ring.unpins, copy->ring.pins);
    CHECK_OK(dlclose(copy->library));
}

/* Whether the cache's registration of the buffer moves what its middle page holds now. */
static int is_fresh(struct copy *copy, char *buffer)
{
    pincache_reg_t *reg;
    CHECK_OK(CALL(copy, pincache_register)(copy->cache, buffer, PAGES * PAGE, 0, 0, &reg));
    char moved = ring_read_byte(&copy->ring, CALL(copy, pincache_handle)(reg), buffer + PAGE);
    CALL(copy, pincache_release)(copy->cache, reg);
    return moved == buffer[PAGE];
}

static int is_hit(struct copy *copy, char *buffer)
{
    int pins = copy->ring.pins;
    CHECK(is_fresh(copy, buffer));
    return copy->ring.pins == pins;
}

/* Replaces the middle page, in a different way each time, and writes a new byte to it. */
static void replace(char *buffer)
{
    static char turn;
    char *page = buffer + PAGE;
    switch (++turn % 4) {
    case 0: CHECK_OK(madvise(page, PAGE, MADV_DONTNEED)); break;
    case 1: CHECK_OK(syscall(SYS_madvise, page, PAGE, MADV_DONTNEED)); break;
    case 2: CHECK_OK(munmap(page, PAGE)); /* fall through */
    case 3: map_pages_at(page, 1);
    }
    *page = turn;
}

/* The control: where nobody reports the change, the pins must show it. */
static void unreported_changes_move_old_bytes(const char *path)
{
    struct copy copy;
    load(&copy, path, "external");
    char *buffer = map_pages(PAGES);
    CHECK(is_fresh(&copy, buffer));
    for (int way = 0; way < 4; way++) {
        replace(buffer);
        CHECK(!is_fresh(&copy, buffer));
        CALL(&copy, pincache_invalidate)(copy.cache, buffer + PAGE, PAGE);
        CHECK(is_fresh(&copy, buffer));
    }
    unload(&copy);
}

/* Every way of replacing pages, on a buffer that all the copies use. The first must cache it. */
static void check_copies(struct copy *copies, int count, char *buffer)
{
    for (int way = 0; way < 8; way++) {
        for (int i = 0; i < count; i++)
            CHECK(is_fresh(&copies[i], buffer));
        CHECK(is_hit(&copies[0], buffer));
        replace(buffer);
    }
}

int main(int argc, char **argv)
{
    CHECK_EQ(argc, 3);
    unreported_changes_move_old_bytes(argv[1]);

    struct copy copies[2];
    char *buffer = map_pages(PAGES);
    load(&copies[0], argv[1], "auto");
    if (strcmp(CALL(&copies[0], pincache_monitor)(copies[0].cache), "none") == 0)
        skip("no monitor works here");
    check_copies(copies, 1, buffer);

    /* The hooks and the watch on the buffer outlive the library's handle. */
    unload(&copies[0]);
    for (int way = 0; way < 4; way++)
        replace(buffer);

    load(&copies[0], argv[1], "auto");
    load(&copies[1], argv[2], "auto");
    CHECK(CALL(&copies[0], pincache_register) != CALL(&copies[1], pincache_register));
    check_copies(copies, 2, buffer);

    /* Memory that the second copy meets first. Mapped apart, so that it joins no watched mapping. */
    char *other = map_pages(PAGES + 2) + PAGE;
    CHECK(mprotect(other - PAGE, PAGE, PROT_NONE) == 0 &&
          mprotect(other + PAGES * PAGE, PAGE, PROT_NONE) == 0);
    for (int way = 0; way < 8; way++) {
        CHECK(is_fresh(&copies[1], other) && is_fresh(&copies[0], other));
        replace(other);
    }

    unload(&copies[0]);
    unload(&copies[1]);
    CHECK(munmap(buffer, PAGES * PAGE) == 0 && munmap(other, PAGES * PAGE) == 0);
    return 0;
}
