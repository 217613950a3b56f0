/* With accelerator.c, the only file that names symbols of libopen-pal. */
#include "abi.h"

#include <stdio.h>
#include <string.h>

extern const char opal_version_string[];
extern struct abi_class mca_rcache_base_registration_t_class;
extern struct abi_class opal_mutex_t_class;
extern int opal_leave_pinned;
extern bool opal_leave_pinned_pipeline;

int mca_base_component_var_register(const void *component, const char *name, const char *help,
                                    int type, void *enumerator, int bind, int flags, int level,
                                    int scope, void *storage);
int mca_base_var_find(const char *project, const char *framework, const char *component,
                      const char *name);
int mca_base_var_get_value(int index, const void *value, void *source, const char **file);

void abi_declare_parameter(struct abi_component *component, const char *name, const char *help,
                           char **value)
{
    *value = NULL;
    mca_base_component_var_register(component, name, help, ABI_VAR_STRING, NULL, 0, 0,
                                    ABI_VAR_LEVEL_TUNER, ABI_VAR_SCOPE_READONLY, value);
}

const char *abi_rcache_selection(void)
{
    const char **storage = NULL;
    int index = mca_base_var_find("opal", "rcache", NULL, NULL);
    if (index < 0 || mca_base_var_get_value(index, &storage, NULL, NULL) != ABI_SUCCESS)
        return "";
    return storage && *storage ? *storage : "";
}

static bool is_series(const char *series)
{
    return strncmp(opal_version_string, series, strlen(series)) == 0;
}

bool abi_check(void)
{
    static const char refusal[] = "rcache pincache: refusing to run, so transports that need a "
                                  "registration cache will not start. Open MPI";
    if (!is_series("4.1.") && !is_series("5.0.")) {
        fprintf(stderr, "%s %s has an unknown layout; 4.1 and 5.0 are known.\n", refusal,
                opal_version_string);
        return false;
    }
    size_t registration = mca_rcache_base_registration_t_class.instance_size;
    size_t mutex = opal_mutex_t_class.instance_size;
    size_t known_mutex = sizeof(((struct abi_module *) NULL)->lock);
    bool known_registration = registration == ABI_GPU_REGISTRATION_SIZE ||
                              (registration == ABI_PLAIN_REGISTRATION_SIZE && is_series("4.1."));
    if (known_registration && mutex <= known_mutex)
        return true;
    fprintf(stderr,
            "%s %s has an unknown layout: registrations of %zu bytes (known: %zu, and %zu on 4.1) "
            "and mutexes of %zu (known: %zu). Was it built with --enable-debug?\n",
            refusal, opal_version_string, registration, ABI_GPU_REGISTRATION_SIZE,
            ABI_PLAIN_REGISTRATION_SIZE, mutex, known_mutex);
    return false;
}

void abi_construct_registration(struct abi_registration *reg)
{
    reg->class = &mca_rcache_base_registration_t_class;
    reg->object_references = 1;
}

bool abi_has_buffer_id(void)
{
    return mca_rcache_base_registration_t_class.instance_size == ABI_GPU_REGISTRATION_SIZE;
}

int32_t *abi_access_flags(struct abi_registration *reg)
{
    return abi_has_buffer_id() ? &reg->tail.gpu.access_flags : &reg->tail.plain.access_flags;
}

bool abi_reports_unmaps(void)
{
    return opal_leave_pinned == 1 || opal_leave_pinned_pipeline;
}

bool abi_forbids_leave_pinned(void)
{
    return opal_leave_pinned == 0 && !opal_leave_pinned_pipeline;
}
