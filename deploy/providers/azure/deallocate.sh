# shellcheck shell=sh
# Runs on a machine that has lost its scheduler, with the identity that `create` has given it.
ask() { curl -fsS --retry 5 --noproxy "*" -H Metadata:true "http://169.254.169.254/metadata/$1"; }
token=$(ask "identity/oauth2/token?api-version=2018-02-01&resource=https://management.azure.com/" | sed 's/.*"access_token":"\([^"]*\)".*/\1/')
id=$(ask "instance/compute/resourceId?api-version=2021-02-01&format=text")
echo "Authorization: Bearer $token" | curl -fsS --retry 5 -H @- -d "" "https://management.azure.com$id/deallocate?api-version=2024-07-01" || poweroff
