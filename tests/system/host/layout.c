/* Compiles only if the component's statement of Open MPI's layouts agrees with 4.1's own headers. */
#include "opal_config.h"

/* 5.0 has the layout of a 4.1 that was built for CUDA. */
#undef OPAL_CUDA_GDR_SUPPORT
#define OPAL_CUDA_GDR_SUPPORT WITH_GPU_BUFFER_ID

#include "opal/mca/base/mca_base_var.h"
#include "opal/mca/rcache/rcache.h"

#include "abi.h"

#define SAME(ours, theirs) _Static_assert((long) (ours) == (long) (theirs), #ours);
#define SIZE(ours, theirs) SAME(sizeof(struct ours), sizeof(theirs))
#define FIELD(ours, our_field, theirs, their_field)                                                \
    SAME(offsetof(struct ours, our_field), offsetof(theirs, their_field))                          \
    SAME(sizeof(((struct ours *) 0)->our_field), sizeof(((theirs *) 0)->their_field))

SAME(ABI_SUCCESS, OPAL_SUCCESS)
SAME(ABI_ERROR, OPAL_ERROR)
SAME(ABI_ERR_OUT_OF_RESOURCE, OPAL_ERR_OUT_OF_RESOURCE)
SAME(ABI_ERR_BAD_PARAM, OPAL_ERR_BAD_PARAM)
SAME(ABI_ERR_NOT_AVAILABLE, OPAL_ERR_NOT_AVAILABLE)
SAME(ABI_FLAG_BYPASS, MCA_RCACHE_FLAGS_CACHE_BYPASS)
SAME(ABI_FLAG_PERSIST, MCA_RCACHE_FLAGS_PERSIST)
SAME(ABI_FLAG_ACCELERATOR_MEMORY, MCA_RCACHE_FLAGS_CUDA_GPU_MEM)
SAME(ABI_ACCESS_LOCAL_WRITE, MCA_RCACHE_ACCESS_LOCAL_WRITE)
SAME(ABI_ACCESS_REMOTE_READ, MCA_RCACHE_ACCESS_REMOTE_READ)
SAME(ABI_ACCESS_REMOTE_WRITE, MCA_RCACHE_ACCESS_REMOTE_WRITE)
SAME(ABI_ACCESS_REMOTE_ATOMIC, MCA_RCACHE_ACCESS_REMOTE_ATOMIC)
SAME(ABI_VAR_STRING, MCA_BASE_VAR_TYPE_STRING)
SAME(ABI_VAR_LEVEL_TUNER, OPAL_INFO_LVL_4)
SAME(ABI_VAR_SCOPE_READONLY, MCA_BASE_VAR_SCOPE_READONLY)

FIELD(abi_class, instance_size, opal_class_t, cls_sizeof)

#define REGISTRATION(ours, theirs)                                                                 \
    FIELD(abi_registration, ours, mca_rcache_base_registration_t, theirs)
REGISTRATION(class, super.super.super.obj_class)
REGISTRATION(object_references, super.super.super.obj_reference_count)
REGISTRATION(rcache, rcache)
REGISTRATION(base, base)
REGISTRATION(bound, bound)
REGISTRATION(ref_count, ref_count)
REGISTRATION(flags, flags)
#if WITH_GPU_BUFFER_ID
REGISTRATION(tail.gpu.access_flags, access_flags)
SAME(ABI_GPU_REGISTRATION_SIZE, sizeof(mca_rcache_base_registration_t))
#else
REGISTRATION(tail.plain.access_flags, access_flags)
SAME(ABI_PLAIN_REGISTRATION_SIZE, sizeof(mca_rcache_base_registration_t))
#endif

#define RESOURCE(field) FIELD(abi_resources, field, mca_rcache_base_resources_t, field)
SIZE(abi_resources, mca_rcache_base_resources_t)
RESOURCE(cache_name)
RESOURCE(reg_data)
RESOURCE(sizeof_reg)
RESOURCE(register_mem)
RESOURCE(deregister_mem)

#define COMPONENT(ours, theirs) FIELD(abi_component, ours, mca_rcache_base_component_t, theirs)
SIZE(abi_component, mca_rcache_base_component_t)
COMPONENT(project_name, rcache_version.mca_project_name)
COMPONENT(framework_name, rcache_version.mca_type_name)
COMPONENT(name, rcache_version.mca_component_name)
COMPONENT(version.major, rcache_version.mca_component_major_version)
COMPONENT(open, rcache_version.mca_open_component)
COMPONENT(close, rcache_version.mca_close_component)
COMPONENT(register_parameters, rcache_version.mca_register_component_params)
COMPONENT(init, rcache_init)

#define MODULE(ours, theirs) FIELD(abi_module, ours, mca_rcache_base_module_t, theirs)
MODULE(component, rcache_component)
MODULE(register_range, rcache_register)
MODULE(deregister, rcache_deregister)
MODULE(find, rcache_find)
MODULE(invalidate_range, rcache_invalidate_range)
MODULE(finalize, rcache_finalize)
MODULE(evict, rcache_evict)
SAME(offsetof(struct abi_module, lock), offsetof(mca_rcache_base_module_t, lock))
_Static_assert(sizeof(struct abi_module) >= sizeof(mca_rcache_base_module_t), "the lock has no room");
