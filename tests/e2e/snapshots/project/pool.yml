name: pool
type: attached
description: Machines that join by themselves
tags: {room: basement}
allow_host_environment: true
