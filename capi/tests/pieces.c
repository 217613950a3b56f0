/* Lists, buffers that are too large for one registration, several caches, and exact requests. */
#include "counting.h"

static struct backend first, second;

static void check_piece(const pincache_pieces_t *pieces, size_t index, size_t buffer, char *addr,
                        size_t len)
{
    const pincache_piece_t *piece = pincache_pieces_get(pieces, index);
    CHECK_EQ(piece->buffer, buffer);
    CHECK_PTR(piece->addr, addr);
    CHECK_EQ(piece->len, len);
    CHECK_PTR(piece->handle, pincache_handle(piece->reg));
    CHECK_PTR(((pincache_request_t *) piece->handle)->argument, &first);
}

int main(void)
{
    char *memory = map_pages(8), limit[32];
    pincache_config_t *config = quiet_config();
    snprintf(limit, sizeof limit, "%zu", 2 * PAGE);
    CHECK_OK(pincache_config_set(config, "max_registration", limit));
    start(&first, config);
    start(&second, quiet_config());

    pincache_reg_t *reg;
    CHECK_EQ(pincache_register(first.cache, memory, 3 * PAGE, 0, 0, &reg), -E2BIG);
    CHECK_OK(pincache_register_with(second.cache, memory + 7 * PAGE + 5, 10, 0,
                                    PINCACHE_FLAG_EXACT | PINCACHE_FLAG_BYPASS, limit, &reg));
    CHECK_EQ(pincache_reg_len(reg), 10);
    CHECK_PTR(((pincache_request_t *) pincache_handle(reg))->argument, limit);
    pincache_release(second.cache, reg);

    pincache_buffer_t list[] = {{first.cache, memory, 3 * PAGE}, {second.cache, memory, 3 * PAGE}};
    pincache_pieces_t *pieces;
    second.register_result = -EACCES;
    CHECK_EQ(pincache_register_pieces(list, 2, 0, PINCACHE_FLAG_BYPASS, NULL, &pieces), -EACCES);
    CHECK_EQ(live(&first), 0);
    second.register_result = 0;

    for (int is_blocking = 0; is_blocking < 2; is_blocking++) {
        pincache_pending_t *pending;
        uint32_t flags = PINCACHE_FLAG_BYPASS;
        int result = is_blocking ? pincache_register_pieces(list, 2, 0, flags, &first, &pieces)
                                 : pincache_begin_pieces(list, 2, 0, flags, &first, &pieces, &pending);
        CHECK_OK(result == -EINPROGRESS ? pincache_pending_take_pieces(pending, &pieces) : result);
        CHECK_EQ(pincache_pieces_count(pieces), 3);
        check_piece(pieces, 0, 0, memory, 2 * PAGE);
        check_piece(pieces, 1, 0, memory + 2 * PAGE, PAGE);
        check_piece(pieces, 2, 1, memory, 3 * PAGE);
        CHECK(!pincache_pieces_get(pieces, 3));
        (is_blocking ? pincache_pieces_release : pincache_pieces_release_later)(pieces);
        CHECK_EQ(pincache_collect(first.cache) + pincache_collect(second.cache), is_blocking ? 0 : 3);
        CHECK_EQ(live(&first) + live(&second), 0);
    }

    CHECK_OK(pincache_register_pieces(NULL, 0, 0, 0, NULL, &pieces));
    CHECK_EQ(pincache_pieces_count(pieces), 0);
    pincache_pieces_release(pieces);
    CHECK_EQ(pincache_register_pieces(NULL, 1, 0, 0, NULL, &pieces), -EINVAL);
    CHECK_EQ(pincache_register_pieces(list, 2, 0, 0, NULL, NULL), -EINVAL);
    list[0].addr = NULL;
    CHECK_EQ(pincache_register_pieces(list, 1, 0, 0, NULL, &pieces), -EINVAL);
    list[0].len = 0;
    CHECK_OK(pincache_register_pieces(list, 1, 0, 0, NULL, &pieces));
    CHECK_EQ(pincache_pieces_count(pieces), 0);
    pincache_pieces_release(pieces);
    list[1].cache = NULL;
    CHECK_EQ(pincache_register_pieces(list, 2, 0, 0, NULL, &pieces), -EINVAL);
    CHECK(!pincache_pieces_count(NULL) && !pincache_pieces_get(NULL, 0));
    pincache_pieces_release(NULL);
    pincache_pending_free(NULL);
    finish(&first);
    finish(&second);
    return 0;
}
