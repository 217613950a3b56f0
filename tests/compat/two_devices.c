/* A libibverbs.so.1 that fills doctor's list: one device has a port that is down, and one does not open. */
#include <errno.h>
#include <infiniband/verbs.h>

#undef ibv_query_port

static struct ibv_device devices[] = {{.name = "down0"}, {.name = "locked0"}};

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device *list[] = {&devices[0], &devices[1], NULL};
    *count = 2;
    return list;
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    static struct ibv_context context;
    errno = EACCES;
    return device == &devices[0] ? &context : NULL;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attributes)
{
    (void) context;
    ((struct ibv_port_attr *) attributes)->state = IBV_PORT_DOWN;
    return port == 1 ? 0 : EINVAL;
}

const char *ibv_port_state_str(enum ibv_port_state state)
{
    (void) state;
    return "down";
}
