// SPDX-License-Identifier: GPL-2.0-only
/* Where each page of a task is stored, in a chain of images. */

#include <sys/stat.h>
#include <unistd.h>

#include "types.h"
#include "image.h"
#include "log.h"
#include "pagemap.h"
#include "stored-pages.h"
#include "xmalloc.h"

int runs_add(struct runs *runs, const struct run *run, unsigned long start, unsigned long end)
{
	struct run part = *run;

	part.start = max(run->start, start);
	part.end = min(run->end, end);
	if (part.start >= part.end)
		return 0;
	part.offset += part.start - run->start;

	if (runs->count) {
		struct run *last = &runs->at[runs->count - 1];

		if (last->end == part.start && same_source(last, &part)) {
			last->end = part.end;
			return 0;
		}
	}
	if (runs->count == runs->room) {
		runs->room = runs->room * 2 + 4;
		if (xrealloc_safe(&runs->at, runs->room * sizeof(part)))
			return -1;
	}
	runs->at[runs->count++] = part;
	return 0;
}

int runs_add_all(struct runs *runs, const struct runs *from, unsigned long start, unsigned long end)
{
	const struct run *run;

	for_each_run(run, from, start, end) {
		if (runs_add(runs, run, start, end))
			return -1;
	}
	return 0;
}

size_t runs_after(const struct runs *runs, unsigned long address)
{
	size_t low = 0, high = runs->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (runs->at[middle].end <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

void runs_free(struct runs *runs)
{
	xfree(runs->at);
	*runs = (struct runs){};
}

static bool covers(const struct runs *runs, unsigned long start, unsigned long end)
{
	const struct run *run;
	unsigned long reached = start;

	for_each_run(run, runs, start, end) {
		if (run->start > reached)
			return false;
		reached = run->end;
	}
	return reached >= end;
}

int stored_pages(struct page_read *pr, struct runs *runs)
{
	struct runs earlier = {};
	struct run own = { .fd = -1 };
	struct stat status;
	int i, ret = -1;

	if (pr->parent && stored_pages(pr->parent, &earlier))
		goto out;

	if (!empty_image(pr->pi)) {
		own.fd = img_raw_fd(pr->pi);
		if (fstat(own.fd, &status)) {
			pr_perror("Can't look at a pages image");
			goto out;
		}
		own.inode = status.st_ino;
		own.written = status.st_mtim.tv_sec * 1000000000ULL + status.st_mtim.tv_nsec;
	}

	for (i = 0; i < pr->nr_pmes; i++) {
		PagemapEntry *entry = pr->pmes[i];

		own.start = entry->vaddr;
		own.end = entry->vaddr + pagemap_len(entry);
		if (pagemap_present(entry)) {
			if (runs_add(runs, &own, own.start, own.end))
				goto out;
			own.offset += pagemap_len(entry);
		} else if (!covers(&earlier, own.start, own.end)) {
			pr_err("The pages at %lx are missing from the parent images\n", own.start);
			goto out;
		} else if (runs_add_all(runs, &earlier, own.start, own.end)) {
			goto out;
		}
	}
	ret = 0;
out:
	runs_free(&earlier);
	return ret;
}

int run_read(const struct run *run, unsigned long start, unsigned long end, void *into)
{
	while (start < end) {
		ssize_t length = pread(run->fd, into, end - start, run->offset + (start - run->start));

		if (length < 0) {
			pr_perror("Can't read the stored pages at %lx", start);
			return -1;
		}
		if (length == 0) {
			pr_err("The stored pages at %lx are cut short\n", start);
			return -1;
		}
		start += length;
		into += length;
	}
	return 0;
}

bool has_parent_pages(struct page_read *pr, unsigned long start, unsigned long end)
{
	int low = 0, high = pr->nr_pmes;

	while (low < high) {
		int middle = low + (high - low) / 2;

		if (pr->pmes[middle]->vaddr + pagemap_len(pr->pmes[middle]) <= start)
			low = middle + 1;
		else
			high = middle;
	}
	for (; low < pr->nr_pmes && pr->pmes[low]->vaddr < end; low++) {
		if (pagemap_in_parent(pr->pmes[low]))
			return true;
	}
	return false;
}
