/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_HELD_MEMORY_H__
#define __CR_HELD_MEMORY_H__

#include "images/vma.pb-c.h"
#include "stored-pages.h"

/* A huge page survives a move only between addresses that are equal modulo its size. */
#define HUGE_BYTES (2UL << 20)

/* A private anonymous mapping of a task, with its contents, somewhere in this process. */
struct held {
	pid_t pid;
	unsigned long start, end;
	int flags;
	void *at;
	struct runs runs;
};

/*
 * Makes this process hold the memory of these images. It keeps the pages that they share with what it held before.
 * A mapping that would take it past `most_bytes` is left for each restore to copy, or to inherit from a parent task.
 */
extern int hold_memory(int images_dir, u64 most_bytes);

/* A fork pays for every page table that it copies, so only the restored tasks inherit what is held. */
extern int pass_held_to_forks(bool is_passed);

/* What is left of `most_bytes`. */
extern u64 room_to_hold(void);

/* The held mapping that an address of a task lies in. */
extern struct held *held_at(pid_t pid, unsigned long address);
/* The one that is exactly this mapping. */
extern struct held *held_mapping(pid_t pid, VmaEntry *vma);

/* The first address from `at` on to which the memory at `start` can move with its huge pages. */
static inline void *aligned_like(void *at, unsigned long start)
{
	return at + ((start - (unsigned long)at) & (HUGE_BYTES - 1));
}

#endif
