/* Runs the test of the plugin that is named, if any. Then tells whether libc is patched. */
#include <dlfcn.h>

#include "../../tests/check.h"

int main(int count, char **arguments)
{
    if (count > 1) {
        void *plugin = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
        CHECK(plugin);
        int (*test)(void) = dlsym(plugin, "test");
        CHECK_OK(test ? test() : 0);
    }

    /* A page of code that has been written to is anonymous. */
    char line[512], rights[8];
    long patched_kib = 0, kib;
    int is_code = 0;
    FILE *maps = fopen("/proc/self/smaps", "r");
    CHECK(maps);
    while (fgets(line, sizeof line, maps)) {
        if (sscanf(line, "%*x-%*x %7s", rights) == 1)
            is_code = rights[2] == 'x' && strstr(line, "/libc.so");
        else if (is_code && sscanf(line, "Anonymous: %ld", &kib) == 1)
            patched_kib += kib;
    }
    printf("libc is %s\n", patched_kib > 0 ? "patched" : "untouched");
    return 0;
}
