#include "loader.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

/* Looks in a loaded library and in what it depends on, which does not include us. */
static void *look_in(const char *library, const char *name, const char *version)
{
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle)
        return NULL;
    void *function = dlvsym(handle, name, version);
    dlclose(handle);
    return function;
}

void *loader_next(const char *soname, const char *name, const char *version, const void *caller)
{
    /* RTLD_NEXT does not see what a plugin depends on, and a Python wheel renames its libraries. */
    Dl_info object;
    void *function = dlvsym(RTLD_NEXT, name, version);
    if (!function)
        function = look_in(soname, name, version);
    if (!function && dladdr(caller, &object))
        function = look_in(object.dli_fname, name, version);
    if (function && dladdr(function, &object))
        dlopen(object.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    dlerror(); /* The program must not find our failures there. */
    return function;
}

struct search {
    const char *prefix;
    struct extent found;
};

static int measure(struct dl_phdr_info *object, size_t size, void *context)
{
    (void) size;
    struct search *search = context;
    const char *slash = strrchr(object->dlpi_name, '/');
    if (strncmp(slash ? slash + 1 : object->dlpi_name, search->prefix, strlen(search->prefix)) != 0)
        return 0;
    search->found.start = object->dlpi_addr;
    for (const ElfW(Phdr) *it = object->dlpi_phdr; it < object->dlpi_phdr + object->dlpi_phnum; it++)
        if (it->p_type == PT_LOAD) /* They are in ascending order. */
            search->found.end = object->dlpi_addr + it->p_vaddr + it->p_memsz;
    return 1;
}

struct extent loader_extent(const char *prefix)
{
    struct search search = {.prefix = prefix};
    dl_iterate_phdr(measure, &search);
    return search.found;
}
