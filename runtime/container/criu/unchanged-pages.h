/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_UNCHANGED_PAGES_H__
#define __CR_UNCHANGED_PAGES_H__

#include <stdbool.h>
#include <sys/types.h>

#include "images/vma.pb-c.h"

struct page_read;

/* Begins to compare a stopped task with its parent images. `pid` is its id in them. */
extern int unchanged_begin(pid_t real_pid, pid_t pid, struct page_read *parent);
/* Whether the parent images have this page as it is now. It is false when in doubt, and when nothing has begun. */
extern bool page_unchanged(VmaEntry *vma, unsigned long address);
extern void unchanged_end(void);

#endif
