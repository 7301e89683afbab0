// SPDX-License-Identifier: GPL-2.0-only
/*
 * A snapshot's large private anonymous mappings, loaded into this process. A restore that is forked from it moves each
 * into place with one mremap(), so the pages are shared by copy-on-write and stay ordinary anonymous memory.
 *
 * Mapping the pages image instead would be wrong: MADV_DONTNEED and growth must give zeroes.
 */

#include <sys/mman.h>
#include <sys/prctl.h>

#include "types.h"
#include "held-memory.h"
#include "image.h"
#include "log.h"
#include "pagemap.h"
#include "protobuf.h"
#include "xmalloc.h"

#include "images/mm.pb-c.h"
#include "images/pstree.pb-c.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* Less than this is quicker to copy than to carry through every fork. */
#define WORTH_HOLDING (16 * PAGE_SIZE)
/* A block with less than this to load stays in small pages, so that the rest of it is still shared. */
#define WORTH_COLLAPSING (HUGE_BYTES / 4)

/* In order of pid, then of address. */
struct holdings {
	struct held *at;
	size_t count;
	u64 bytes_left;
};

static struct holdings holdings;

static int by_place(const void *key, const void *element)
{
	const struct held *a = key, *b = element;

	if (a->pid != b->pid)
		return a->pid < b->pid ? -1 : 1;
	return a->start < b->start ? -1 : a->start >= b->end;
}

int pass_held_to_forks(bool is_passed)
{
	size_t i;

	for (i = 0; i < holdings.count; i++) {
		const struct held *held = &holdings.at[i];

		if (madvise(held->at, held->end - held->start, is_passed ? MADV_DOFORK : MADV_DONTFORK)) {
			pr_perror("Can't say who inherits the memory for %lx", held->start);
			return -1;
		}
	}
	return 0;
}

u64 room_to_hold(void)
{
	return holdings.bytes_left;
}

struct held *held_at(pid_t pid, unsigned long address)
{
	struct held key = { .pid = pid, .start = address };

	return holdings.count ? bsearch(&key, holdings.at, holdings.count, sizeof(key), by_place) : NULL;
}

struct held *held_mapping(pid_t pid, VmaEntry *vma)
{
	struct held *held = held_at(pid, vma->start);

	return held && held->start == vma->start && held->end == vma->end ? held : NULL;
}

static void *place_of(const struct held *held, unsigned long address)
{
	return held->at + (address - held->start);
}

static unsigned long bytes_between(const struct runs *runs, unsigned long start, unsigned long end)
{
	const struct run *run;
	unsigned long bytes = 0;

	for_each_run(run, runs, start, end)
		bytes += min(run->end, end) - max(run->start, start);
	return bytes;
}

static bool can_be_held(VmaEntry *vma)
{
	return (vma->status & ~VMA_AREA_HEAP) == (VMA_AREA_REGULAR | VMA_ANON_PRIVATE) &&
	       (vma->flags & ~MAP_NORESERVE) == (MAP_PRIVATE | MAP_ANONYMOUS);
}

/*
 * Makes the one mapping that `held` needs: programs can mremap() only what is one mapping. If it starts inside an
 * earlier one it is made of that, which is then given.
 */
static struct held *map(struct held *held)
{
	unsigned long length = held->end - held->start, kept;
	struct held *earlier = held_at(held->pid, held->start);
	void *room, *at, *made;

	room = mmap(NULL, length + HUGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (room == MAP_FAILED)
		return NULL;
	at = aligned_like(room, held->start);

	if (earlier && earlier->flags == held->flags) {
		kept = min(earlier->end, held->end) - held->start;
		made = mremap(place_of(earlier, held->start), kept, length, MREMAP_MAYMOVE | MREMAP_FIXED, at);
	} else {
		earlier = NULL;
		made = mmap(at, length, PROT_READ | PROT_WRITE, held->flags | MAP_FIXED, -1, 0);
	}
	if (made == MAP_FAILED) {
		munmap(room, length + HUGE_BYTES);
		return NULL;
	}
	if (at > room)
		munmap(room, at - room);
	munmap(at + length, room + HUGE_BYTES - at);
	held->at = at;
	return earlier;
}

/* Lists what the mapping lacks, given the runs that it came with. */
static int find_missing(const struct held *held, const struct runs *present, struct runs *missing)
{
	const struct run *run, *old;

	for_each_run(run, &held->runs, held->start, held->end) {
		unsigned long reached = run->start;

		for_each_run(old, present, run->start, run->end) {
			if (!same_source(run, old))
				continue;
			if (runs_add(missing, run, reached, old->start))
				return -1;
			reached = old->end;
		}
		if (runs_add(missing, run, reached, run->end))
			return -1;
	}
	return 0;
}

/* The pages that the snapshot does not have must read as zeroes. */
static int drop_others(const struct held *held)
{
	unsigned long reached = held->start;
	size_t i;

	for (i = 0; i <= held->runs.count; i++) {
		unsigned long next = i < held->runs.count ? held->runs.at[i].start : held->end;

		if (next > reached && madvise(place_of(held, reached), next - reached, MADV_DONTNEED)) {
			pr_perror("Can't drop the pages at %lx", reached);
			return -1;
		}
		if (i < held->runs.count)
			reached = held->runs.at[i].end;
	}
	return 0;
}

/*
 * Huge pages leave a fork almost no page tables to copy. Only full blocks get them, so no page appears that the task
 * did not have. Collapsing sets no flag on the mapping, as MADV_HUGEPAGE would, and a failure only costs time.
 */
static void make_huge(const struct held *held, const struct runs *missing)
{
	unsigned long block, first = 0, next = 0;
	const struct run *run;

	prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
	for_each_run(run, missing, held->start, held->end) {
		for (block = round_down(run->start, HUGE_BYTES); block < run->end; block += HUGE_BYTES) {
			volatile char *byte = place_of(held, block);

			if (block < next || bytes_between(&held->runs, block, block + HUGE_BYTES) < HUGE_BYTES ||
			    bytes_between(missing, block, block + HUGE_BYTES) < WORTH_COLLAPSING)
				continue;
			/* The kernel collapses only a block that has a page. */
			*byte = *byte;
			if (block > next) {
				if (next)
					madvise(place_of(held, first), next - first, MADV_COLLAPSE);
				first = block;
			}
			next = block + HUGE_BYTES;
		}
	}
	if (next)
		madvise(place_of(held, first), next - first, MADV_COLLAPSE);
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
}

/* A mapping for which there is no room is left to be copied by each restore. */
static int load(struct held *held)
{
	struct held *earlier = map(held);
	struct runs none = {}, missing = {};
	const struct run *run;
	int ret = -1;

	if (!held->at)
		return 0;
	if (find_missing(held, earlier ? &earlier->runs : &none, &missing) || (earlier && drop_others(held)))
		goto out;
	make_huge(held, &missing);
	for_each_run(run, &missing, held->start, held->end) {
		if (run_read(run, run->start, run->end, place_of(held, run->start)))
			goto out;
	}
	ret = 0;
out:
	runs_free(&missing);
	return ret;
}

static int hold_mappings(pid_t pid, MmEntry *mm, const struct runs *stored, struct holdings *next)
{
	size_t i;

	for (i = 0; i < mm->n_vmas; i++) {
		VmaEntry *vma = mm->vmas[i];
		struct held held = { .pid = pid, .start = vma->start, .end = vma->end, .flags = vma->flags };
		unsigned long bytes = bytes_between(stored, vma->start, vma->end);

		if (!can_be_held(vma) || bytes < WORTH_HOLDING || bytes > next->bytes_left)
			continue;
		if (runs_add_all(&held.runs, stored, vma->start, vma->end) || load(&held))
			return -1;
		if (!held.at) {
			runs_free(&held.runs);
			continue;
		}
		if (xrealloc_safe(&next->at, (next->count + 1) * sizeof(held)))
			return -1;
		next->at[next->count++] = held;
		next->bytes_left -= bytes;
	}
	return 0;
}

static int hold_task(int images_dir, pid_t pid, struct holdings *next)
{
	struct runs stored = {};
	struct page_read pr;
	struct cr_img *image;
	MmEntry *mm;
	int ret;

	image = open_image_at(images_dir, CR_FD_MM, O_RSTR, pid);
	if (!image)
		return -1;
	ret = pb_read_one_eof(image, &mm, PB_MM);
	close_image(image);
	/* A zombie has no memory. */
	if (ret <= 0)
		return ret;

	ret = open_page_read_at(images_dir, pid, &pr, PR_TASK);
	if (ret > 0) {
		ret = stored_pages(&pr, &stored) ?: hold_mappings(pid, mm, &stored, next);
		pr.close(&pr);
	}
	runs_free(&stored);
	mm_entry__free_unpacked(mm, NULL);
	return ret;
}

/* Unmaps what no new mapping was made of. The holes that those left may have been filled since. */
static void release(struct held *old, const struct holdings *next)
{
	unsigned long reached = old->start;
	size_t i;

	for (i = 0; i < next->count; i++) {
		const struct held *heir = &next->at[i];

		if (heir->pid != old->pid || heir->flags != old->flags || heir->start < old->start ||
		    heir->start >= old->end)
			continue;
		if (heir->start > reached)
			munmap(place_of(old, reached), heir->start - reached);
		reached = heir->end;
	}
	if (reached < old->end)
		munmap(place_of(old, reached), old->end - reached);
	runs_free(&old->runs);
}

int hold_memory(int images_dir, u64 most_bytes)
{
	struct holdings next = { .bytes_left = most_bytes };
	struct cr_img *tree;
	PstreeEntry *task;
	size_t i;
	int ret;

	tree = open_image_at(images_dir, CR_FD_PSTREE, O_RSTR);
	if (!tree)
		return -1;
	while ((ret = pb_read_one_eof(tree, &task, PB_PSTREE)) > 0) {
		ret = hold_task(images_dir, task->pid, &next);
		pstree_entry__free_unpacked(task, NULL);
		if (ret)
			break;
	}
	close_image(tree);
	if (ret)
		return -1;

	if (next.count)
		qsort(next.at, next.count, sizeof(*next.at), by_place);
	for (i = 0; i < holdings.count; i++)
		release(&holdings.at[i], &next);
	xfree(holdings.at);
	holdings = next;
	return 0;
}
