/* Hits one buffer, for instructions.sh. Usage: instructions HITS FLAGS */
#include <pincache.h>
#include <stdlib.h>

static int pin(void *registrations, const pincache_request_t *request, void **handle)
{
    ++*(int *)registrations;
    *handle = request->addr;
    return 0;
}

static int unpin(void *context, void *handle)
{
    (void)context, (void)handle;
    return 0;
}

int main(int argc, char **argv)
{
    static _Alignas(4096) char buffer[4096];
    int registrations = 0;
    pincache_t *cache;
    pincache_config_t *config = pincache_config_new();
    /* valgrind has no userfaultfd. A hit runs the same instructions with either monitor. */
    if (argc != 3 || pincache_config_set(config, "monitor", "external") ||
        pincache_create(config, pin, unpin, &registrations, &cache))
        return 1;
    for (int hits = atoi(argv[1]); hits > 0; hits--) {
        pincache_reg_t *reg;
        if (pincache_register(cache, buffer, sizeof buffer, PINCACHE_ACCESS_LOCAL_WRITE, atoi(argv[2]), &reg))
            return 1;
        pincache_release(cache, reg);
    }
    return registrations != 1;
}
