/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_STORED_PAGES_H__
#define __CR_STORED_PAGES_H__

#include <stdbool.h>
#include <sys/types.h>

#include "int.h"

struct page_read;

/* Consecutive pages of a task that lie side by side in one pages image. */
struct run {
	unsigned long start, end;
	/* The image is open only for as long as its page_read is. Its inode and time name it for good. */
	int fd;
	ino_t inode;
	u64 written;
	off_t offset;
};

/* In order of address. */
struct runs {
	struct run *at;
	size_t count, room;
};

/* Says where each page of a task is stored, through all the parent images. */
extern int stored_pages(struct page_read *pr, struct runs *runs);

/* Adds the part of a run that lies between two addresses, if there is any. */
extern int runs_add(struct runs *runs, const struct run *run, unsigned long start, unsigned long end);
/* The same, for each of several runs. */
extern int runs_add_all(struct runs *runs, const struct runs *from, unsigned long start, unsigned long end);
/* The index of the first run that ends after an address. */
extern size_t runs_after(const struct runs *runs, unsigned long address);
extern void runs_free(struct runs *runs);

/* Whether two runs get the pages at which they overlap from the same bytes of the same image. */
static inline bool same_source(const struct run *a, const struct run *b)
{
	return a->inode == b->inode && a->written == b->written && a->offset - a->start == b->offset - b->start;
}

extern int run_read(const struct run *run, unsigned long start, unsigned long end, void *into);

/* Whether any page between two addresses is stored in a parent image. */
extern bool has_parent_pages(struct page_read *pr, unsigned long start, unsigned long end);

#define for_each_run(run, runs, from, to)                                                                        \
	for (run = (runs)->at + runs_after(runs, from); run < (runs)->at + (runs)->count && run->start < (to); \
	     run++)

#endif
