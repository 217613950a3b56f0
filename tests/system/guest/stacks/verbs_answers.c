/*
 * Prints what verbs answers to calls that a cache could turn from a refusal into a success, or the reverse.
 * Each probe first leaves behind the region that would tempt a cache.
 */
#include <errno.h>
#include <sys/wait.h>

#include "link.h"

enum { PAGE = 4096, SMALL = 100, LOCAL = IBV_ACCESS_LOCAL_WRITE, ALL = WRITABLE | IBV_ACCESS_REMOTE_READ };

static struct ibv_pd *pd;
static struct ibv_mr *peer;

static struct ibv_mr *reg(void *addr, size_t bytes, unsigned access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, addr, bytes, access);
    REQUIRE(mr);
    return mr;
}

static void dereg(struct ibv_mr *mr)
{
    REQUIRE(ibv_dereg_mr(mr) == 0);
}

/* A page that has been registered and deregistered. */
static char *used_page(unsigned access)
{
    char *page = map(PAGE);
    dereg(reg(page, PAGE, access));
    return page;
}

static void say_error(const char *probe, int error)
{
    printf("%s: %s\n", probe, error ? strerror(error) : "works");
}

static void say_region(const char *probe, struct ibv_mr *mr)
{
    say_error(probe, mr ? 0 : errno);
    if (mr)
        dereg(mr);
}

static void say_move(const char *probe, enum ibv_wr_opcode operation, void *local, uint32_t lkey, void *remote,
                     uint32_t rkey, uint32_t bytes)
{
    struct link link = link_open(pd);
    printf("%s: %s\n", probe, link_move(link, operation, local, lkey, remote, rkey, bytes) ? "works" : "refused");
    link_close(link);
}

static void say_send(const char *probe, void *from, uint32_t lkey, uint32_t bytes)
{
    say_move(probe, IBV_WR_RDMA_WRITE, from, lkey, peer->addr, peer->rkey, bytes);
}

static void say_peer_write(const char *probe, void *to, uint32_t rkey, uint32_t bytes)
{
    say_move(probe, IBV_WR_RDMA_WRITE, peer->addr, peer->lkey, to, rkey, bytes);
}

static void keys(void)
{
    char *page = used_page(LOCAL);
    struct ibv_mr *mr = reg(page, SMALL, 0);
    say_send("send", page, mr->lkey, SMALL);
    say_send("lkey overrun", page, mr->lkey, SMALL + 1);
    say_move("read into a read-only region", IBV_WR_RDMA_READ, page, mr->lkey, peer->addr, peer->rkey, SMALL);
    uint32_t key = mr->lkey;
    dereg(mr);
    say_send("lkey after deregistration", page, key, SMALL);

    page = used_page(ALL);
    mr = reg(page, SMALL, WRITABLE);
    say_peer_write("peer's write", page, mr->rkey, SMALL);
    say_peer_write("rkey overrun", page, mr->rkey, SMALL + 1);
    key = mr->rkey;
    dereg(mr);
    say_peer_write("rkey after deregistration", page, key, SMALL);

    page = used_page(ALL);
    mr = reg(page, PAGE, IBV_ACCESS_REMOTE_READ);
    say_peer_write("peer's write to a read-only region", page, mr->rkey, SMALL);
    dereg(mr);
    mr = reg(page, PAGE, LOCAL);
    say_peer_write("peer's write to a local region", page, mr->rkey, SMALL);
    dereg(mr);
}

static void arguments(void)
{
    char *page = used_page(ALL);
    say_region("remote write without local write", ibv_reg_mr(pd, page, PAGE, IBV_ACCESS_REMOTE_WRITE));
    say_region("unknown right", ibv_reg_mr(pd, page, PAGE, 1 << 17));
    say_region("on-demand paging", ibv_reg_mr(pd, page, PAGE, IBV_ACCESS_ON_DEMAND));
    say_region("relaxed ordering", ibv_reg_mr(pd, page, PAGE, IBV_ACCESS_RELAXED_ORDERING));
    say_region("empty range", ibv_reg_mr(pd, page, 0, LOCAL));
    say_region("range that wraps", ibv_reg_mr(pd, page, SIZE_MAX, LOCAL));
    say_region("null address", ibv_reg_mr(pd, NULL, PAGE, LOCAL));

    char *iova = (char *) (1L << 40);
    struct ibv_mr *mr = ibv_reg_mr_iova(pd, page, PAGE, (uintptr_t) iova, ALL);
    REQUIRE(mr);
    say_peer_write("write at the iova", iova, mr->rkey, SMALL);
    say_peer_write("write at the address, beside an iova", page, mr->rkey, SMALL);
    dereg(mr);

    errno = EDOM;
    struct ibv_mr *first = reg(page + 1, SMALL, LOCAL), *second = reg(page + 1, SMALL, LOCAL);
    printf("fields: offset %td, length %zu, own domain %d, distinct %d\n", (char *) second->addr - page,
           second->length, second->pd == pd && second->context == pd->context, first != second);
    dereg(first);
    say_send("send after a twin's deregistration", page + 1, second->lkey, SMALL);
    errno = EDOM;
    dereg(second);
    dereg(reg(page + 1, SMALL, LOCAL));
    say_error("errno after successes", errno);
}

static void memory(void)
{
    char *page = used_page(LOCAL);
    REQUIRE(mprotect(page, PAGE, PROT_READ) == 0);
    say_region("read-only memory", ibv_reg_mr(pd, page, PAGE, LOCAL));

    page = map(PAGE);
    dereg(reg(page + SMALL, SMALL, 0));
    REQUIRE(mprotect(page, 1, PROT_NONE) == 0);
    say_region("unreadable memory", ibv_reg_mr(pd, page + SMALL, SMALL, 0));

    page = used_page(LOCAL);
    REQUIRE(syscall(SYS_mprotect, page, (long) PAGE, (long) PROT_READ) == 0);
    say_region("memory made read-only through syscall()", ibv_reg_mr(pd, page, PAGE, LOCAL));

    page = used_page(LOCAL);
    REQUIRE(munmap(page, PAGE) == 0);
    say_region("unmapped memory", ibv_reg_mr(pd, page, PAGE, LOCAL));
}

static void say_bind(const char *probe, struct ibv_mr *mr)
{
    struct link link = link_open(pd);
    struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
    REQUIRE(window);
    struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED,
                               .bind_info = {mr, (uintptr_t) mr->addr, SMALL, IBV_ACCESS_REMOTE_WRITE}};
    struct ibv_wc completion = {.status = IBV_WC_GENERAL_ERR};
    if (ibv_bind_mw(link.qp, window, &bind) == 0)
        while (ibv_poll_cq(link.cq, 1, &completion) == 0)
            usleep(100);
    printf("%s: %s\n", probe, completion.status == IBV_WC_SUCCESS ? "works" : "refused");
    if (completion.status == IBV_WC_SUCCESS)
        say_peer_write("write through the window", mr->addr, window->rkey, SMALL);
    REQUIRE(ibv_dealloc_mw(window) == 0);
    link_close(link);
    dereg(mr);
}

static void windows(void)
{
    char *page = used_page(LOCAL);
    say_bind("window", reg(page, PAGE, LOCAL | IBV_ACCESS_MW_BIND));
    say_bind("window on a region that allows none", reg(page, PAGE, LOCAL));
}

static void reregistration(void)
{
    for (unsigned access = LOCAL; access <= WRITABLE; access += IBV_ACCESS_REMOTE_WRITE) {
        char *page = used_page(access);
        struct ibv_mr *mr = reg(page, PAGE, access), *twin = reg(page, PAGE, access);
        printf("rereg with no length: %d\n", ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, page, 0, 0));
        say_send("send after that", page, mr->lkey, SMALL);
        printf("rereg: %d\n", ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ));
        say_send("send from its twin", page, twin->lkey, SMALL);
        dereg(mr);
        dereg(twin);
    }
}

static void domains(void)
{
    struct ibv_pd *other = ibv_alloc_pd(pd->context);
    char *page = used_page(LOCAL);
    struct ibv_mr *mr = ibv_reg_mr(other, page, PAGE, LOCAL);
    REQUIRE(mr);
    say_send("lkey of another domain", page, mr->lkey, SMALL);
    say_error("dealloc with a region left", ibv_dealloc_pd(other));
    dereg(mr);
    say_region("registration after that", ibv_reg_mr(other, page, PAGE, LOCAL));
    say_error("dealloc", ibv_dealloc_pd(other));

    /* The new domain tends to get the address of the old. */
    for (int round = 0; round < 3; round++) {
        struct ibv_pd *usual = pd;
        pd = open_domain();
        dereg(reg(page, SMALL, LOCAL));
        mr = reg(page, PAGE, WRITABLE);
        say_move("write on a new device", IBV_WR_RDMA_WRITE, page, reg(page, SMALL, LOCAL)->lkey, page, mr->rkey, SMALL);
        say_error("close with regions left", ibv_close_device(pd->context));
        pd = usual;
    }
}

/* With RDMAV_FORK_SAFE, registered pages are kept out of a child. */
static void forking(void)
{
    char *page = used_page(LOCAL);
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        *page = 1;
        pd = open_domain();
        dereg(reg(page, PAGE, LOCAL));
        exit(0);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    printf("a child that uses deregistered memory: status %d\n", status);
}

int main(int count, char **words)
{
    pd = open_domain();
    peer = reg(map(PAGE), PAGE, ALL);
    if (count > 1 && strcmp(words[1], "fork") == 0) {
        forking();
        return 0;
    }
    keys();
    arguments();
    memory();
    windows();
    reregistration();
    domains();
    printf("finished\n");
    return 0;
}
