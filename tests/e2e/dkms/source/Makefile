obj-m := tiny.o
