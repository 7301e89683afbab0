/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_POSIX_MQUEUE_H__
#define __CR_POSIX_MQUEUE_H__

#include "files.h"

#include "images/ipc-var.pb-c.h"
#include "images/regfile.pb-c.h"

#define MQUEUE_FS_MAGIC 0x19800202

extern const struct fdtype_ops mqueue_dump_ops;

/* Both run in the IPC namespace: one after all tasks are dumped, the other before any is forked. */
extern int dump_mqueues(IpcVarEntry *var);
extern int restore_mqueues(IpcVarEntry *var);

extern int open_mqueue(RegFileEntry *rfe);

#endif /* __CR_POSIX_MQUEUE_H__ */
