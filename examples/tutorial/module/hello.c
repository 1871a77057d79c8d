// SPDX-License-Identifier: GPL-2.0
/* /dev/hello: reads as a line made of the firmware, a parameter and hello_core's version. */
#include <linux/firmware.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/string.h>

#include "hello_core.h"

#define FIRMWARE "hello/greeting.txt"

static char *audience = "nobody";
module_param(audience, charp, 0444);
MODULE_PARM_DESC(audience, "Whom the device greets");

static char line[128];

static ssize_t hello_read(struct file *file, char __user *buffer, size_t size, loff_t *offset)
{
	return simple_read_from_buffer(buffer, size, offset, line, strlen(line));
}

static const struct file_operations operations = {
	.owner = THIS_MODULE, /* An open file keeps the module loaded. */
	.read = hello_read,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "hello",
	.fops = &operations,
	.mode = 0444,
};

static int __init hello_init(void)
{
	const struct firmware *firmware;
	char greeting[32];
	int error = misc_register(&device);

	if (error)
		return error;
	error = request_firmware_direct(&firmware, FIRMWARE, device.this_device);
	if (error) {
		misc_deregister(&device);
		return error;
	}
	scnprintf(greeting, sizeof(greeting), "%.*s", (int)firmware->size, firmware->data);
	release_firmware(firmware);
	scnprintf(line, sizeof(line), "%s, %s, from version %s\n", strim(greeting), audience,
		  hello_core_version());
	return 0;
}
module_init(hello_init);

static void __exit hello_exit(void)
{
	misc_deregister(&device);
}
module_exit(hello_exit);

MODULE_DESCRIPTION("A device that greets");
MODULE_FIRMWARE(FIRMWARE);
MODULE_LICENSE("GPL");
MODULE_VERSION(HELLO_VERSION);
