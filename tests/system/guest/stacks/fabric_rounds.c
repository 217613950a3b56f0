/* libfabric with two domains, each with a cache of its own. Both send each buffer, one after the other. */
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include "rounds.h"

enum { DOMAINS = 2 };

static struct network {
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *completions;
    struct fid_ep *endpoint;
    struct fid_mr *target;
    fi_addr_t self;
    char *arrived;
    uint64_t last_key;
} networks[DOMAINS];

/* Sends for which libfabric had kept the registration. */
static int reused;

static void open_network(struct network *it, struct fid_fabric *fabric, struct fi_info *info)
{
    struct fi_av_attr av = {.type = FI_AV_UNSPEC};
    struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_CONTEXT};
    REQUIRE(fi_domain(fabric, info, &it->domain, NULL) == 0);
    REQUIRE(fi_av_open(it->domain, &av, &it->addresses, NULL) == 0);
    REQUIRE(fi_cq_open(it->domain, &cq, &it->completions, NULL) == 0);
    REQUIRE(fi_endpoint(it->domain, info, &it->endpoint, NULL) == 0);
    REQUIRE(fi_ep_bind(it->endpoint, &it->addresses->fid, 0) == 0);
    REQUIRE(fi_ep_bind(it->endpoint, &it->completions->fid, FI_TRANSMIT | FI_RECV) == 0);
    REQUIRE(fi_enable(it->endpoint) == 0);

    char name[256];
    size_t length = sizeof name;
    REQUIRE(fi_getname(&it->endpoint->fid, name, &length) == 0);
    REQUIRE(fi_av_insert(it->addresses, name, 1, &it->self, 0, NULL) == 1);
    it->arrived = map(BYTES);
    REQUIRE(fi_mr_reg(it->domain, it->arrived, BYTES, FI_REMOTE_WRITE, 0, 0, 0, &it->target, NULL) == 0);
}

static void close_network(struct network *it)
{
    struct fid *parts[] = {&it->endpoint->fid, &it->target->fid, &it->completions->fid, &it->addresses->fid,
                           &it->domain->fid};
    for (size_t index = 0; index < sizeof parts / sizeof *parts; index++)
        REQUIRE(fi_close(parts[index]) == 0);
}

static bool send_on(struct network *it, char *buffer, char value)
{
    struct fid_mr *source;
    struct fi_cq_entry completion;
    ssize_t result;
    memset(it->arrived, 0, BYTES);
    REQUIRE(fi_mr_reg(it->domain, buffer, BYTES, FI_WRITE, 0, 0, 0, &source, NULL) == 0);
    reused += fi_mr_key(source) == it->last_key;
    it->last_key = fi_mr_key(source);
    while ((result = fi_write(it->endpoint, buffer, BYTES, fi_mr_desc(source), it->self, (uintptr_t) it->arrived,
                              fi_mr_key(it->target), NULL)) == -FI_EAGAIN)
        fi_cq_read(it->completions, NULL, 0);
    REQUIRE(result == 0);
    while ((result = fi_cq_read(it->completions, &completion, 1)) == -FI_EAGAIN)
        usleep(100);
    REQUIRE(result == 1 && fi_close(&source->fid) == 0);
    return is_filled(it->arrived, value);
}

static bool send_buffer(char *buffer, char value)
{
    bool is_right = true;
    for (int index = 0; index < DOMAINS; index++)
        is_right &= send_on(&networks[index], buffer, value);
    return is_right;
}

int main(void)
{
    /* libfabric's patch begins there, and pincache's does not. */
    const volatile char *first_byte = dlsym(dlopen("libc.so.6", RTLD_LAZY), "munmap");
    char unpatched = *first_byte;

    struct fi_info *info, *hints = fi_allocinfo();
    hints->caps = FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("verbs;ofi_rxm");
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    REQUIRE(fi_getinfo(FI_VERSION(1, 9), "192.0.2.1", NULL, FI_SOURCE, hints, &info) == 0);
    struct fid_fabric *fabric;
    REQUIRE(fi_fabric(info->fabric_attr, &fabric, NULL) == 0);

    /* The monitor stops with the last domain, and must start again. */
    struct fid_domain *early;
    REQUIRE(fi_domain(fabric, info, &early, NULL) == 0 && fi_close(&early->fid) == 0);

    for (int index = 0; index < DOMAINS; index++)
        open_network(&networks[index], fabric, info);
    run_rounds(send_buffer);
    printf("version=%u reused=%d patched=%d\n", FI_MAJOR(fi_version()), reused, *first_byte != unpatched);

    for (int index = 0; index < DOMAINS; index++)
        close_network(&networks[index]);
    REQUIRE(fi_close(&fabric->fid) == 0);
    return 0;
}
