#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>

struct library library;

static bool bind_shared(void)
{
    /* One that the process has loaded already comes first, and then the component's run path. */
    void *shared = dlopen(PINCACHE_SONAME, RTLD_NOW | RTLD_LOCAL);
    if (!shared)
        return false;
#define AND_FOUND(name) &&(library.name = dlsym(shared, "pincache_" #name))
    if (true LIBRARY_FUNCTIONS(AND_FOUND))
        return true;
    dlclose(shared);
    return false;
}

static void bind(void)
{
#define OWN(name) .name = pincache_##name,
    if (bind_shared())
        library.run_report = dlsym(RTLD_DEFAULT, "pincache_run_report");
    else
        library = (struct library){LIBRARY_FUNCTIONS(OWN)};
    /* Leave no message for the program's next dlerror(). */
    dlerror();
}

void library_bind(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind);
}
