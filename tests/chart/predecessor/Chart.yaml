apiVersion: v2
name: kmm
description: Stands in for the Go operator's chart, with only what makes taking over from it hard
version: 0.0.1
