/*
 * A program that links the C library, and has a cache of its own beside the component's. It prints the
 * rung of that cache, and how many registrations each has left after the program's miss.
 */
#include <mpi.h>

#include "transport.h"

int main(void)
{
    static struct transport transport;
    static struct ring ring;
    MPI_Init(NULL, NULL);
    CHECK(transport_open(&transport, "test"));
    char *memory = map_pages(4);
    use(&transport, memory);

    pincache_t *cache;
    pincache_reg_t *reg;
    ring_open(&ring);
    CHECK_OK(pincache_create(NULL, ring_pin, ring_unpin, &ring, &cache));
    CHECK_OK(pincache_register(cache, memory + 2 * PAGE, 1, 0, 0, &reg));
    pincache_release(cache, reg);
    printf("monitor=%s component=%d program=%d\n", pincache_monitor(cache), live(&transport),
           ring.pins - ring.unpins);

    CHECK_OK(pincache_destroy(cache));
    transport_close(&transport);
    MPI_Finalize();
    return 0;
}
