#include "options.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static struct options values;

static bool has_word(const char *variable, const char *word)
{
    static const char between[] = ", \t\n'\"";
    const char *text = getenv(variable);
    for (size_t length; text && *(text += strspn(text, between)); text += length) {
        length = strcspn(text, between);
        if (length == strlen(word) && strncasecmp(text, word, length) == 0)
            return true;
    }
    return false;
}

/* The spellings of the library's switches. */
static bool is_on(const char *variable)
{
    static const char *const words[] = {"on", "yes", "y", "true", "1", "enable", "enabled"};
    for (size_t index = 0; index < sizeof words / sizeof *words; index++)
        if (has_word(variable, words[index]))
            return true;
    return false;
}

static void read_variables(void)
{
    const char *started = getenv("PINCACHE_RUN_PID");
    values = (struct options){
        .print_stats = is_on("PINCACHE_PRINT_STATS"),
        .cache_remote = is_on("PINCACHE_RUN_CACHE_REMOTE"),
        .without_verbs = has_word("PINCACHE_RUN_WITHOUT", "verbs"),
        .without_libfabric = has_word("PINCACHE_RUN_WITHOUT", "libfabric"),
        .without_ucx = has_word("PINCACHE_RUN_WITHOUT", "ucx"),
        .started = started ? atoi(started) : 0,
    };
}

const struct options *options(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_variables);
    return &values;
}
