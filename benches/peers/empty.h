/* The shared library behind contenders/floor.h. */
#include <stddef.h>

int empty_get(void *cache, void *addr, size_t len, unsigned access, unsigned flags, void **registration);
void empty_release(void *cache, void *registration);
