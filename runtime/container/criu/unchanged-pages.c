// SPDX-License-Identifier: GPL-2.0-only
/*
 * Finding the pages that a dump need not store again, on kernels without soft-dirty tracking.
 *
 * This process is a fork of the holder that the task was restored from, if that still lives. A page that is still the
 * holder's frame has not been written. Any other is compared with the stored one, byte by byte.
 */

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "types.h"
#include "held-memory.h"
#include "image.h"
#include "log.h"
#include "mem.h"
#include "unchanged-pages.h"
#include "util.h"
#include "xmalloc.h"

#define PME_EXCLUSIVE (1ULL << 56)
/* A smaller mapping is quicker to restore from one image. */
#define WORTH_COMPARING (16 * PAGE_SIZE)
#define WINDOW_PAGES	512

static struct {
	bool has_begun;
	pid_t real_pid, pid;
	int pagemap, own_pagemap, memory;
	struct runs stored;
	void *now, *before;

	/* The pages that were looked at last. */
	unsigned long start, end;
	u64 entries[WINDOW_PAGES];
	bool unchanged[WINDOW_PAGES];
} task;

int unchanged_begin(pid_t real_pid, pid_t pid, struct page_read *parent)
{
	task.has_begun = true;
	task.real_pid = real_pid;
	task.pid = pid;
	task.start = task.end = 0;
	task.pagemap = open_proc(real_pid, "pagemap");
	task.memory = open_proc(real_pid, "mem");
	task.own_pagemap = open_proc(PROC_SELF, "pagemap");
	task.now = xmalloc(WINDOW_PAGES * PAGE_SIZE);
	task.before = xmalloc(WINDOW_PAGES * PAGE_SIZE);
	if (task.pagemap < 0 || task.memory < 0 || task.own_pagemap < 0 || !task.now || !task.before)
		return -1;
	return stored_pages(parent, &task.stored);
}

void unchanged_end(void)
{
	if (!task.has_begun)
		return;
	task.has_begun = false;
	close_safe(&task.pagemap);
	close_safe(&task.memory);
	close_safe(&task.own_pagemap);
	xfree(task.now);
	xfree(task.before);
	runs_free(&task.stored);
}

static size_t index_of(unsigned long address)
{
	return (address - task.start) / PAGE_SIZE;
}

/* Reads the window's entries, from a process that has its pages at `address`. */
static bool read_entries(int pagemap, unsigned long address, u64 *entries)
{
	ssize_t length = index_of(task.end) * sizeof(u64);

	return pread(pagemap, entries, length, address / PAGE_SIZE * sizeof(u64)) == length;
}

static bool is_same_frame(u64 a, u64 b)
{
	return a & b & PME_PRESENT && PME_PFRAME(a) && PME_PFRAME(a) == PME_PFRAME(b);
}

/* The kernel moves pages about, so a frame counts only if it is the holder's both before and after the look. */
static bool look_beside(const struct held *held)
{
	unsigned long own = (unsigned long)held->at + (task.start - held->start), address;
	u64 first[WINDOW_PAGES], last[WINDOW_PAGES];
	const struct run *run, *source;

	if (!read_entries(task.own_pagemap, own, first) || !read_entries(task.pagemap, task.start, task.entries) ||
	    !read_entries(task.own_pagemap, own, last))
		return false;

	for_each_run(run, &task.stored, task.start, task.end) {
		unsigned long start = max(run->start, task.start), end = min(run->end, task.end);

		for_each_run(source, &held->runs, start, end) {
			if (!same_source(run, source))
				continue;
			for (address = max(start, source->start); address < min(end, source->end); address += PAGE_SIZE) {
				size_t i = index_of(address);

				task.unchanged[i] = is_same_frame(task.entries[i], first[i]) &&
						    is_same_frame(task.entries[i], last[i]);
			}
		}
	}
	return true;
}

/* process_vm_readv() is the quicker, but it pins, which would give the task its own copy of each shared page. */
static void compare(const struct run *run, unsigned long start, unsigned long end, bool is_shared)
{
	struct iovec here = { task.now, end - start }, there = { (void *)start, end - start };
	unsigned long offset;
	ssize_t length;

	if (is_shared)
		length = pread(task.memory, task.now, end - start, start);
	else
		length = process_vm_readv(task.real_pid, &here, 1, &there, 1, 0);
	if (length != end - start || run_read(run, start, end, task.before))
		return;
	for (offset = 0; offset < length; offset += PAGE_SIZE)
		task.unchanged[index_of(start + offset)] = !memcmp(task.now + offset, task.before + offset, PAGE_SIZE);
}

static bool is_in_doubt(unsigned long address)
{
	size_t i = index_of(address);

	return !task.unchanged[i] && (task.entries[i] & (PME_PRESENT | PME_FILE)) == PME_PRESENT;
}

static void look(VmaEntry *vma, unsigned long address)
{
	struct held *held = held_at(task.pid, address);
	const struct run *run;

	task.start = address;
	task.end = min_t(unsigned long, vma->end, address + WINDOW_PAGES * PAGE_SIZE);
	if (held)
		task.end = min(task.end, held->end);
	memset(task.unchanged, 0, sizeof(task.unchanged));
	if (!(held ? look_beside(held) : read_entries(task.pagemap, task.start, task.entries)))
		return;

	for_each_run(run, &task.stored, task.start, task.end) {
		unsigned long limit = min(run->end, task.end), start, end;

		for (start = max(run->start, task.start); start < limit; start = end + PAGE_SIZE) {
			bool is_shared = false;

			for (end = start; end < limit && is_in_doubt(end); end += PAGE_SIZE)
				is_shared |= !(task.entries[index_of(end)] & PME_EXCLUSIVE);
			if (end > start)
				compare(run, start, end, is_shared);
		}
	}
}

static bool can_be_in_parent(VmaEntry *vma)
{
	u32 special = VMA_AREA_VDSO | VMA_AREA_AIORING | VMA_AREA_SHSTK | VMA_EXT_PLUGIN;

	return vma->end - vma->start >= WORTH_COMPARING && !(vma->status & special) &&
	       !(vma->flags & (MAP_HUGETLB | MAP_GROWSDOWN));
}

bool page_unchanged(VmaEntry *vma, unsigned long address)
{
	if (!task.has_begun)
		return false;
	if (address < task.start || address >= task.end) {
		if (!can_be_in_parent(vma))
			return false;
		look(vma, address);
	}
	return task.unchanged[index_of(address)];
}
