/*
 * The component's count of users, alone, so that its races are far more frequent than behind a cache.
 * Every release must find a user, and every hold must come back exactly once.
 */
#include "check.h"
#include "users.h"

enum { THREADS = 6, ROUNDS = 3000000 };

static struct tally root;
static atomic_bool is_held[THREADS][ROUNDS];
static pthread_barrier_t start;

static void release(pincache_reg_t *hold)
{
    CHECK(!hold || atomic_exchange((atomic_bool *) hold, false));
}

/* As after a handover, it takes no account of whose tally it is. */
static void remove_user(void)
{
    pincache_reg_t *hold;
    CHECK(users_take(&root, &hold));
    release(hold);
}

static void *add_and_remove(void *argument)
{
    atomic_bool *holds = argument;
    pthread_barrier_wait(&start);
    for (int round = 0; round < ROUNDS; round++) {
        holds[round] = true;
        pincache_reg_t *hold = (pincache_reg_t *) &holds[round];
        CHECK(users_add(&root, &hold));
        release(hold);
        remove_user();
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    root.thread = this_thread();
    CHECK_OK(pthread_barrier_init(&start, NULL, THREADS));
    for (int i = 1; i < THREADS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, add_and_remove, is_held[i]));
    add_and_remove(is_held[0]);
    for (int i = 1; i < THREADS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));

    CHECK(!users_take(&root, &(pincache_reg_t *){NULL}));
    for (int i = 0; i < THREADS; i++)
        for (int round = 0; round < ROUNDS; round++)
            CHECK(!is_held[i][round]);
    users_free(&root);
    return 0;
}
