// SPDX-License-Identifier: GPL-2.0
/* The lower half of the driver, which hello.ko needs. */
#include <linux/module.h>

#include "hello_core.h"

const char *hello_core_version(void)
{
	return HELLO_VERSION;
}
EXPORT_SYMBOL_GPL(hello_core_version);

MODULE_DESCRIPTION("Shared code of the hello device");
MODULE_LICENSE("GPL");
MODULE_VERSION(HELLO_VERSION);
