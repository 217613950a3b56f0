/*
 * Threads register more than the memlock limit allows, but hold little at once. Regions that go past the
 * cache must get the room of those that it keeps idle.
 */
#include <pthread.h>

#include "link.h"

enum { THREADS = 4, BUFFERS = 16, PASSES = 10, SIZE = 16 << 10 };

static struct ibv_pd *shared;

static void *work(void *unused)
{
    static const unsigned rights[] = {IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE, WRITABLE, IBV_ACCESS_MW_BIND};
    char *memory = map(BUFFERS * SIZE);
    for (int pass = 0; pass < PASSES; pass++) {
        struct ibv_pd *own = ibv_alloc_pd(shared->context);
        REQUIRE(own);
        for (int buffer = 0; buffer < BUFFERS; buffer++) {
            for (size_t index = 0; index < sizeof rights / sizeof *rights; index++) {
                struct ibv_mr *mr = ibv_reg_mr(buffer % 2 ? own : shared, memory + buffer * SIZE, SIZE, rights[index]);
                REQUIRE(mr && ibv_dereg_mr(mr) == 0);
            }
        }
        REQUIRE(ibv_dealloc_pd(own) == 0);
    }
    return unused;
}

int main(void)
{
    pthread_t threads[THREADS];
    shared = open_domain();
    for (int index = 0; index < THREADS; index++)
        REQUIRE(pthread_create(&threads[index], NULL, work, NULL) == 0);
    for (int index = 0; index < THREADS; index++)
        REQUIRE(pthread_join(threads[index], NULL) == 0);
    REQUIRE(ibv_dealloc_pd(shared) == 0);
    return 0;
}
