/* A library to preload: -DPEER=1 or 2 patches libc as UCX does, and without it mprotect loses pages. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef PEER
/* The first peer ends in libc's syscall(), and the second goes round it. x86-64 only. */
static int replacement(void *addr, size_t len)
{
    long result = SYS_munmap;
    if (PEER == 1)
        return syscall(SYS_munmap, addr, len);
    __asm__ volatile("syscall" : "+a"(result) : "D"(addr), "S"(len) : "rcx", "r11", "memory");
    return result < 0 ? -1 : 0;
}

__attribute__((constructor)) static void patch(void)
{
    unsigned char jump[12] = {0x48, 0xb8, [10] = 0xff, 0xe0}; /* movabs $replacement, %rax; jmp *%rax */
    uintptr_t target = (uintptr_t) replacement, code = (uintptr_t) munmap;
    void *pages = (void *) (code & -4096);
    memcpy(jump + 2, &target, sizeof target);
    if (mprotect(pages, 8192, PROT_READ | PROT_WRITE | PROT_EXEC) != 0)
        abort();
    memcpy((void *) code, jump, sizeof jump);
    mprotect(pages, 8192, PROT_READ | PROT_EXEC);
}
#else
/* To a pin, this is a kernel that moves the program to a copy of the page. */
int mprotect(void *addr, size_t len, int protection)
{
    if (protection == PROT_READ)
        madvise(addr, len, MADV_DONTNEED);
    return syscall(SYS_mprotect, addr, len, protection);
}
#endif
