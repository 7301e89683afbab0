/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_INODE_SEARCH_H__
#define __CR_INODE_SEARCH_H__

#include <stdbool.h>
#include <sys/types.h>

#include "int.h"

/* Opens a path as a task with this root would, so no link leads out of it. */
extern int open_in_root(int root, const char *path, int flags);

/*
 * A path to an inode of the frozen tasks, or NULL. The device is in the
 * kernel's encoding. The search favours what is below the directory @near.
 */
extern char *search_inode(unsigned int s_dev, u64 ino, const char *near);

#endif /* __CR_INODE_SEARCH_H__ */
