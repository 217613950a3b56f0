#include "report.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "options.h"

struct total {
    struct total *next;
    uint64_t value;
    char name[];
};

static struct layer {
    struct layer *next;
    const char *rung;
    struct total *totals;
    char *failure;
    char name[];
} *layers;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct layer *layer_named(const char *name)
{
    struct layer **link = &layers;
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link + strlen(name) + 1)))
        strcpy((*link)->name, name);
    return *link;
}

static void add(void *layer, const char *name, uint64_t value)
{
    struct total **link = &((struct layer *) layer)->totals;
    pthread_mutex_lock(&lock);
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link + strlen(name) + 1)))
        strcpy((*link)->name, name);
    if (*link)
        (*link)->value += value;
    pthread_mutex_unlock(&lock);
}

void pincache_run_report(const char *name, const pincache_t *cache)
{
    if (!options()->print_stats || !name || !cache)
        return;
    const char *rung = pincache_monitor(cache);
    pthread_mutex_lock(&lock);
    struct layer *layer = layer_named(name);
    if (layer)
        layer->rung = rung;
    pthread_mutex_unlock(&lock);
    if (layer)
        pincache_list_stats(cache, add, layer);
}

void report_failure(const char *name, const char *why)
{
    if (!options()->print_stats)
        return;
    pthread_mutex_lock(&lock);
    struct layer *layer = layer_named(name);
    if (layer && !layer->failure)
        layer->failure = strdup(why);
    pthread_mutex_unlock(&lock);
}

void report_line(int fd, const char *format, ...)
{
    char *line;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&line, format, arguments);
    va_end(arguments);
    if (length < 0)
        return;
    while (write(fd, line, (size_t) length) < 0 && errno == EINTR)
        continue;
    free(line);
}

static void write_totals(int fd, const struct layer *layer)
{
    char *numbers;
    size_t length;
    FILE *text = open_memstream(&numbers, &length);
    if (!text)
        return;
    for (const struct total *total = layer->totals; total; total = total->next)
        fprintf(text, " %s=%" PRIu64, total->name, total->value);
    if (fclose(text) == 0)
        report_line(fd, "pincache: layer=%s rung=%s%s\n", layer->name, layer->rung, numbers);
    free(numbers);
}

bool report_write(int fd)
{
    pthread_mutex_lock(&lock);
    for (const struct layer *layer = layers; layer; layer = layer->next) {
        if (layer->rung)
            write_totals(fd, layer);
        if (layer->failure)
            report_line(fd, "pincache: the %s layer had no cache: %s\n", layer->name, layer->failure);
    }
    bool has_lines = layers != NULL;
    pthread_mutex_unlock(&lock);
    return has_lines;
}

void report_forget_in_child(void)
{
    lock = (pthread_mutex_t) PTHREAD_MUTEX_INITIALIZER;
    layers = NULL;
}
