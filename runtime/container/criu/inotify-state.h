/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_INOTIFY_STATE_H__
#define __CR_INOTIFY_STATE_H__

#include <stdbool.h>
#include <sys/types.h>

#include "images/fsnotify.pb-c.h"

/* If a frozen task holds the watched file by a deleted name, notes how. */
extern bool inotify_find_holder(InotifyWdEntry *we, bool *has_links);

/* Notes where the instance is open: at @fd of the real @pid. */
extern int inotify_note_owner(InotifyFileEntry *ie, pid_t pid, int fd);

/* Sets a watch with its own number and all its flags. */
extern int inotify_set_watch(int fd, InotifyWdEntry *we);

/* The last step of a restore, when CRIU has stopped touching files. */
extern int inotify_restore_late(InotifyFileEntry *ie);

#endif /* __CR_INOTIFY_STATE_H__ */
