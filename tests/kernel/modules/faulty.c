// SPDX-License-Identifier: GPL-2.0
/* Goes wrong in its init with in_init=HOW, or later when HOW is written to its `now`. */
#include <linux/string.h>

#include "common.h"

static char *in_init = "";
module_param(in_init, charp, 0);
static char *volatile nowhere;

int faulty_do(const char *how);

noinline int faulty_do(const char *how)
{
	if (sysfs_streq(how, "null"))
		*nowhere = 1;
	if (sysfs_streq(how, "in-kernel"))
		return strlen(nowhere) + 1;
	BUG_ON(sysfs_streq(how, "bug"));
	WARN_ON(sysfs_streq(how, "warn"));
	return 0;
}
EXPORT_SYMBOL_GPL(faulty_do);

static int set_now(const char *value, const struct kernel_param *parameter)
{
	return faulty_do(value);
}
module_param_call(now, set_now, NULL, NULL, 0200);

static int __init start(void)
{
	return faulty_do(in_init);
}
module_init(start);

static void __exit stop(void)
{
}
module_exit(stop);
