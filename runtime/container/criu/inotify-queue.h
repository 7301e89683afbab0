/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_INOTIFY_QUEUE_H__
#define __CR_INOTIFY_QUEUE_H__

#include <sys/types.h>

#include "images/fsnotify.pb-c.h"

/* Copies the first @bytes of the queue to the entry, and leaves only those in it. */
extern int inotify_save_queue(int fd, InotifyFileEntry *ie, int bytes);

/* Gives the instance the entry's events and watches, in place of those it has. */
extern int inotify_replay_queue(int fd, InotifyFileEntry *ie);

#endif /* __CR_INOTIFY_QUEUE_H__ */
