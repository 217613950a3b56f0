/*
 * Replaces registered pages in each way and by each route, and reads through the key that the cache
 * gives next. It prints how many cases read old bytes, and how many were cached beforehand.
 *
 * Usage: staleness [held] [deaf]
 *   held   the old registration is still held, as by a transfer that has not completed
 *   deaf   Open MPI's hook does not reach the cache
 */
#include <linux/userfaultfd.h>
#include <mpi.h>

#include "replace.h"
#include "transport.h"

static struct transport transport;
static int keeps_holding, cached;

/* Returns what after() has to release. */
static struct pinned *before(char *buffer)
{
    *buffer = 'o';
    struct pinned *first = hold(&transport, buffer, PAGE, 0, 0);
    if (!keeps_holding)
        release(&transport, first);
    int pins = transport.ring.pins;
    use(&transport, buffer);
    cached += transport.ring.pins == pins;
    return keeps_holding ? first : NULL;
}

/* Whether the key is stale. */
static int after(char *buffer, struct pinned *first)
{
    *buffer = 'n';
    char byte = read_through_cache(&transport, buffer, 0);
    if (first)
        release(&transport, first);
    return byte != 'n';
}

static void report(const char *name, int stale)
{
    printf("%s: stale=%d cached=%d\n", name, stale, cached);
    cached = 0;
}

static void replace_private_pages(enum route route)
{
    int stale = 0;
    for (enum way way = 0; way < WAYS; way++) {
        char *buffer = map_apart(4 * PAGE);
        struct pinned *first = before(buffer);
        replace_pages(route, way, buffer, 4 * PAGE);
        stale += after(buffer, first);
    }
    report(route_names[route], stale);
}

static void truncate_shared_file(void)
{
    int file;
    char *buffer = map_file(&file, PAGE);
    struct pinned *first = before(buffer);
    renew_file(file, PAGE);
    report("truncate", after(buffer, first));
}

int main(int argc, char **argv)
{
    if (close((int) syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY)) != 0)
        skip("userfaultfd is blocked here");
    MPI_Init(NULL, NULL);
    CHECK(transport_open(&transport, "test"));
    for (int i = 1; i < argc; i++) {
        keeps_holding |= strcmp(argv[i], "held") == 0;
        if (strcmp(argv[i], "deaf") == 0)
            transport.rcache->invalidate_range = NULL;
    }
    for (enum route route = 0; route < ROUTES; route++)
        replace_private_pages(route);
    truncate_shared_file();
    transport_close(&transport);
    MPI_Finalize();
    return 0;
}
